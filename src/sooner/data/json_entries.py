"""The entries of JSON Lines, of a JSON array, or of indented objects one after another."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from sooner.data.lines import Lines, undecoded
from sooner.data.record import is_message
from sooner.errors import FileError, one_line

_GAP = re.compile(r"(?:[\s,]+|(?://|#|```).*)*")  # Between entries: commas, comments and Markdown fences.
_DECODER = json.JSONDecoder(strict=False)  # A tab typed inside a string means a tab.


def json_entries(source: str, lines: Lines) -> Iterator[tuple[int, Any]]:
    """Each entry's line, and its value or the ValueError that says why it has none. Only JSON Lines is streamed."""
    first_number, first = next(((number, text) for number, text in lines if _skip_gap(text, 0) < len(text)), (1, ""))
    if _is_unfinished(first):
        rest = list(lines)
        try:
            yield from _scan(first_number, first + "".join(text for _, text in rest))
            return
        except json.JSONDecodeError as error:
            following = islice((text for _, text in rest if text.strip()), 3)
            if first.strip() == "{" or first.lstrip()[0] == "[" or not any(text[0] == "{" for text in following):
                raise FileError(f"{source}, line {first_number + error.lineno - 1}: {_explain(error)}") from None
        lines = iter(rest)  # JSON Lines after all, whose first line is cut short.
    for number, text in chain([(first_number, first)], lines):
        try:
            yield from _scan(number, text.rstrip())
        except json.JSONDecodeError as error:
            yield number, ValueError(_explain(error))


def _is_unfinished(line: str) -> bool:
    text = line.rstrip()
    try:
        _scan(1, text)
    except json.JSONDecodeError as error:
        return error.pos >= len(text)
    return False


def _scan(line: int, text: str) -> list[tuple[int, Any]]:
    """The values in `text`, which begins at `line`, with arrays of entries opened up."""
    entries = []
    in_array = False
    counted = position = 0
    while (position := _skip_gap(text, position)) < len(text):
        if in_array and text[position] == "]":
            in_array, position = False, position + 1
            continue
        if not in_array and _opens_array_of_entries(text, position):
            in_array, position = True, position + 1
            continue
        value, end = _decode(text, position)
        line += text.count("\n", counted, position)
        entries.append((line, undecoded(text[position:end]) or value))
        counted, position = position, end
    if in_array:
        raise json.JSONDecodeError("Expecting ']'", text, position)
    return entries


def _opens_array_of_entries(text: str, position: int) -> bool:
    """A list of token ids or of messages is one entry."""
    if text[position] != "[":
        return False
    start = _skip_gap(text, position + 1)
    first = None if text.startswith("]", start) else _decode(text, start)[0]
    return type(first) is not int and not is_message(first)


def _skip_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position


def _decode(text: str, position: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, position)
    except json.JSONDecodeError:
        raise
    except (RecursionError, ValueError) as error:  # Too deep a nesting, or too long a number.
        raise json.JSONDecodeError(one_line(error), text, position) from None


def _explain(error: json.JSONDecodeError) -> str:
    return f"it is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}); correct or remove it"
