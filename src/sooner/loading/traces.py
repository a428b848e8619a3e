"""Recorded requests and responses, as token ids."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from sooner.data import Record
from sooner.data.lines import describe
from sooner.errors import FileError, RequestError
from sooner.text.tokenizer import Tokenizer

UNCATEGORISED = "all"

_Prompt = str | list[int] | Sequence[Mapping[str, Any]]


def tokenise_traces(
    path: str, records: Iterable[Record], tokenizer: Tokenizer
) -> Iterator[tuple[str, list[int], list[int]]]:
    """Each response's category, prompt and tokens. A bad entry is an error, since skipping it would skew the score."""
    for record in records:
        if record.error:
            raise FileError(record.error)
        try:
            for prompt, response in _exchanges(record):
                tokens = tokenizer.encode(response, add_special_tokens=False)
                yield record.category or UNCATEGORISED, _encode(prompt, tokenizer), tokens
        except RequestError as error:
            raise FileError(f"{describe(path)}, line {record.line}: {error}") from None


def _exchanges(record: Record) -> list[tuple[_Prompt, str]]:
    """With a response, the messages are its history; without one, each assistant turn is a response."""
    messages = record.messages or []
    if record.response is not None:
        return [(record.prompt or messages, record.response)]
    exchanges: list[tuple[_Prompt, str]] = [
        (messages[:index], message["content"])
        for index, message in enumerate(messages)
        if index and message["role"] == "assistant" and isinstance(message.get("content"), str)
    ]
    if not exchanges:
        raise RequestError("there is no response to replay; add a 'response', or an assistant's message")
    return exchanges


def _encode(prompt: _Prompt, tokenizer: Tokenizer) -> list[int]:
    if isinstance(prompt, str):
        return tokenizer.encode(prompt, add_special_tokens=False)
    if ids := [token for token in prompt if isinstance(token, int)]:
        if max(ids) >= tokenizer.vocab_size:
            raise RequestError(f"the prompt holds token id {max(ids)}; use ids from 0 to {tokenizer.vocab_size - 1}")
        return ids
    return tokenizer.encode_chat([message for message in prompt if isinstance(message, Mapping)])
