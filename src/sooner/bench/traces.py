"""Recorded requests and responses, as token ids."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from sooner.data import Record
from sooner.data.framing import assistant_turns
from sooner.data.lines import describe
from sooner.data.trace import Trace
from sooner.errors import FileError, OptionError, RequestError
from sooner.sampling.params import SamplingParams
from sooner.text.encoding import encode_prompt
from sooner.text.tokenizer import Tokenizer

UNCATEGORISED = "all"
_DRAFTING_OPTIONS = ("prediction", "cache_salt")

_Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


def tokenise_traces(path: str, records: Iterable[Record], tokenizer: Tokenizer) -> Iterator[Trace]:
    """One for each response. A bad entry is an error, since skipping it would skew the score."""
    for record in records:
        if record.error:
            raise FileError(record.error)
        try:
            params = SamplingParams(**{key: record.options[key] for key in _DRAFTING_OPTIONS if key in record.options})
            category = record.category or UNCATEGORISED
            prediction = _encode(params.prediction, tokenizer, "prediction") if params.prediction else []
            for prompt, response in _exchanges(record):
                tokens = tokenizer.encode_answer(response)
                yield Trace(category, _encode(prompt, tokenizer, "prompt"), tokens, prediction, params.cache_salt)
        except (OptionError, RequestError) as error:
            raise FileError(f"{describe(path)}, line {record.line}: {error}") from None


def _exchanges(record: Record) -> list[tuple[_Prompt, str]]:
    """With a response, the messages are its history; without one, each assistant turn is a response."""
    messages = record.messages or []
    if record.response is not None:
        return [(record.prompt or messages, record.response)]
    exchanges: list[tuple[_Prompt, str]] = [
        (past, text) for past, text in assistant_turns(messages) if text is not None
    ]
    if not exchanges:
        raise RequestError("there is no response to replay; add a 'response', or an assistant's message")
    return exchanges


def _encode(prompt: _Prompt, tokenizer: Tokenizer, what: str) -> list[int]:
    if isinstance(prompt, str):
        return tokenizer.encode(prompt, add_special_tokens=False)
    ids = encode_prompt(tokenizer, prompt)
    if max(ids, default=0) >= tokenizer.vocab_size:
        raise RequestError(f"the {what} holds token id {max(ids)}; use ids from 0 to {tokenizer.vocab_size - 1}")
    return ids
