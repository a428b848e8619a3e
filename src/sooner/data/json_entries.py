"""The entries of JSON Lines, of a JSON array, alone or as an object's `data`, or of objects one after another."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from sooner.data.lines import Lines, undecoded
from sooner.data.record import PROMPT_COLUMNS, is_message
from sooner.errors import FileError, one_line

_NEXT = re.compile(r"[^\s,]|\Z")
_DATA = re.compile(r'"data"\s*:\s*', re.IGNORECASE)
_DECODER = json.JSONDecoder(strict=False)  # A tab typed inside a string means a tab.


def json_entries(source: str, lines: Lines) -> Iterator[tuple[int, Any]]:
    """Each entry's line, and its value or the ValueError that says why it has none. Only JSON Lines is streamed."""
    first_number, first = next(lines)
    if _is_unfinished(first.rstrip()):
        rest = list(lines)
        try:
            yield from list(_scan(first_number, first + "".join(text for _, text in rest)))
            return
        except json.JSONDecodeError as error:
            if first.lstrip()[0] == "[" or not all(text[0] in "{\n" for _, text in rest[:3]):
                raise FileError(f"{source}, line {first_number + error.lineno - 1}: {_explain(error)}") from None
        lines = iter(rest)  # JSON Lines after all, whose first line is cut short.
    for number, text in chain([(first_number, first)], lines):
        try:
            yield from list(_scan(number, text.rstrip()))
        except json.JSONDecodeError as error:
            yield number, ValueError(_explain(error))


def _is_unfinished(text: str) -> bool:
    try:
        _decode(text.lstrip(), 0)
    except json.JSONDecodeError as error:
        return error.pos >= len(text.lstrip())
    return False


def _scan(line: int, text: str, *, opens_lists: bool = True) -> Iterator[tuple[int, Any]]:
    """The values in `text`, which begins at `line`, with lists of entries opened up."""
    start = end = 0
    while (found := _NEXT.search(text, end)) and found[0]:
        line, start = line + text.count("\n", start, found.start()), found.start()
        value, end = _decode(text, start)
        if opens_lists and (items := _list_of_entries(text, value, start, end)):
            yield from _scan(line + text.count("\n", start, items[0]), text[items[0] : items[1]], opens_lists=False)
        else:
            yield line, undecoded(text[start:end]) or value


def _list_of_entries(text: str, value: Any, start: int, end: int) -> tuple[int, int] | None:
    """Where its items stand. A list of token ids or of messages is one entry."""
    if isinstance(value, dict) and PROMPT_COLUMNS.isdisjoint(map(str.lower, value)):
        value = next((item for key, item in value.items() if key.lower() == "data"), None)
        for key in _DATA.finditer(text, start, end) if isinstance(value, list) else ():
            if repr((decoded := _decode(text, key.end()))[0]) == repr(value):
                start, end = key.end(), decoded[1]
    is_list = text[start] == "[" and not any(type(first) is int or is_message(first) for first in value[:1])
    return (start + 1, end - 1) if is_list else None


def _decode(text: str, position: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, position)
    except json.JSONDecodeError:
        raise
    except (RecursionError, ValueError) as error:  # Too deep a nesting, or too long a number.
        raise json.JSONDecodeError(one_line(error), text, position) from None


def _explain(error: json.JSONDecodeError) -> str:
    return f"it is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}); correct or remove it"
