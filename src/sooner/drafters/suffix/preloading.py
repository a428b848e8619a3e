"""Texts to draft from before any request has run."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from sooner.data import read_records
from sooner.data.lines import read_lines
from sooner.drafters.suffix import SuffixDrafter
from sooner.errors import FileError, RequestError
from sooner.text.tokenizer import Tokenizer

_RECORD_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv")


def read(path: str, tokenizer: Tokenizer) -> list[list[int]]:
    try:
        return [tokenizer.encode_answer(text) for text in _texts(path)]
    except RequestError:
        raise FileError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def preload(drafter: SuffixDrafter, texts: Iterable[list[int]]) -> None:
    """Skips what a draft store has already supplied, so that restarts do not pile up copies."""
    state = drafter.export_state()
    stored = {
        tuple(state["tokens"][start:end].tolist()) for start, end in itertools.pairwise(state["offsets"].tolist())
    }
    drafter.preload(tokens for tokens in texts if tuple(tokens) not in stored)


def _texts(path: str) -> Iterator[str]:
    """The answers in a file of records; any other file is one text."""
    if Path(path).suffix.lower() not in _RECORD_SUFFIXES:
        yield "".join(line for _, line in read_lines(str(Path(path).expanduser())))
        return
    found = False
    for record in read_records(path):
        if record.error:
            raise FileError(record.error)
        replies = [message.get("content") for message in record.messages or () if message["role"] == "assistant"]
        for text in (*replies, record.response):
            if isinstance(text, str):
                found = True
                yield text
    if not found:
        raise FileError(f"{path} holds no answers to draft from; give each entry a 'response'")
