"""Recognises the format of a user's file and reads its records."""

import os
import re
from collections.abc import Iterator, Set
from itertools import chain, dropwhile
from pathlib import Path
from typing import Any

from sooner.data.json_entries import json_entries
from sooner.data.lines import JSON_SUFFIXES, Lines, describe, read_lines, undecoded
from sooner.data.record import PROMPT_COLUMNS, PROMPT_KEYS, Record, make_record
from sooner.data.table_entries import parse_header, table_entries
from sooner.data.template import Template, normalise_key
from sooner.errors import FileError

_TABLE_SUFFIXES = (".csv", ".tsv")
_JSON_START = re.compile(r'\s*(\{\s*("|$)|\[\s*([\[{"]|$))')  # Not "[INST] Hi" or "{name}, hello".


def read_records(path: str | os.PathLike[str], template: Template | None = None) -> Iterator[Record]:
    """The entries of a JSON Lines, JSON, CSV, TSV or plain text file; "-" is standard input.

    A bad entry becomes a record with an `error`. Iterating raises FileError if the file is unreadable or empty.
    """
    path = os.path.expanduser(path)
    source = describe(path)
    record = None
    for line, entry in _entries(source, Path(path).suffix.lower(), read_lines(path), template):
        yield (record := make_record(source, line, entry, template))
    if record is None:
        raise FileError(f'{source} has no prompts; write one on each line, such as {{"prompt": "Hello"}}')


def _entries(source: str, suffix: str, lines: Lines, template: Template | None) -> Iterator[tuple[int, Any]]:
    lines = dropwhile(lambda line: not line[1].strip(), lines)
    if (first := next(lines, None)) is None:
        return iter(())
    lines = chain([first], lines)
    if suffix in JSON_SUFFIXES or _JSON_START.match(first[1]):
        return json_entries(source, lines)
    wanted = template.names if template else PROMPT_COLUMNS
    if suffix in _TABLE_SUFFIXES or _is_header(first[1], wanted):
        return table_entries(source, lines, wanted, is_tsv=suffix == ".tsv")
    return ((number, undecoded(text) or text.removesuffix("\n")) for number, text in lines if text.strip())


def _is_header(line: str, wanted: Set[str]) -> bool:
    """A sentence that merely lists the word "prompt" between commas has other words, or punctuation, beside it."""
    names = [normalise_key(column) for column in header.columns] if (header := parse_header(line, wanted)) else []
    may_be_prose = wanted is PROMPT_COLUMNS and set(names).isdisjoint(PROMPT_KEYS) and (len(names) < 2 or ", " in line)
    return bool(names) and not may_be_prose and all(re.fullmatch(r"[^\W_]*(_[^\W_]+){0,2}", name) for name in names)
