"""The rows of a CSV or TSV file, as spreadsheets export them."""

import csv
import re
from collections import deque
from collections.abc import Iterator, Set
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from sooner.data.lines import Lines, undecoded
from sooner.data.template import normalise_key
from sooner.errors import FileError

_DELIMITERS = "\t,;|"
_NO_DELIMITER = "\x1f"
_LONGEST_CELL = 2**31 - 1
_QUOTED = re.compile(r'(?:"[^"]*")+')
_QUOTING = "quote the whole cell, and double the quotes in it"


class Header(NamedTuple):
    columns: list[str]
    delimiter: str
    is_padded: bool = False
    """Otherwise a cell's leading spaces belong to its text."""


def parse_header(text: str, wanted: Set[str]) -> Header | None:
    """None unless it names one of the `wanted` columns. A row that begins with a number is data."""
    for delimiter in _DELIMITERS:
        with suppress(csv.Error):
            cells = [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])]
            if not wanted.isdisjoint(map(normalise_key, cells)) and not cells[0].isdigit():
                is_padded = f"{delimiter} " in _QUOTED.sub("q", text)
                return Header(cells, delimiter if cells[1:] else _NO_DELIMITER, is_padded)
    return None


def table_entries(source: str, lines: Lines, wanted: Set[str], *, is_tsv: bool) -> Iterator[tuple[int, Any]]:
    """Each row's first line, and its cells or a ValueError. Titles above the header are passed over."""
    csv.field_size_limit(_LONGEST_CELL)  # The default is shorter than a long prompt.
    header, lines = _find_header(source, lines, wanted)
    names = [normalise_key(column) for column in header.columns]
    width = max(index for index, name in enumerate(names, 1) if name)
    for line, last, cells in _rows(lines, header):
        text = "".join(cells or ())
        if cells is None:
            extent = f", so all up to line {last} is left out" if last > line else ""
            yield line, ValueError(f"its quotes do not pair up{extent}; {_QUOTING}")
        elif (is_tsv or header.delimiter == "\t") and any(_may_be_rows(cell, header) for cell in cells):
            raise FileError(
                f"{source}, lines {line} to {last}: these are either one quoted cell or rows with stray quotes; "
                f"save the file as CSV, or for each stray quote, {_QUOTING}"
            )
        elif "".join(cells[width:]).strip():
            yield line, ValueError("it has more cells than the header; put quotes around text that has the separator")
        elif text.strip() and (len(names) == 1 or [normalise_key(cell) for cell in cells] != names):
            # Joined tables repeat their header. In a list, that word may be a prompt.
            filled = zip(header.columns, chain(cells, [""] * width), strict=False)
            yield line, undecoded(text) or {column: cell if cell.strip() else None for column, cell in filled if column}


def _find_header(source: str, lines: Lines, wanted: Set[str]) -> tuple[Header, Lines]:
    """The header, and the lines beneath it. A list of prompts needs none."""
    read: list[tuple[int, str]] = []
    above: list[str] = []
    start = quotes = 0
    for number, line in lines:
        read.append((number, line))
        if (quotes := quotes + line.count('"')) % 2:  # The record goes on in a quoted cell.
            continue
        text, start = "".join(line for _, line in read[start:]), len(read)
        if header := parse_header(text, wanted):
            names = [normalise_key(column) for column in header.columns if column]
            if repeated := [name for name in names if names.count(name) > 1]:
                raise FileError(f"{source}, line {number}: there are two {repeated[0]!r} columns; keep one")
            widths = [sum(bool(cell.strip()) for cell in row.split(header.delimiter)) for row in above]
            if widths and widths[-1] and (max(widths) >= len(names) or header.is_padded):
                raise FileError(
                    f"{source}, line {number}: this looks like a header, and the rows above it like data; "
                    "put a header on the first line"
                )
            return header, lines
        above.append(_QUOTED.sub("q", text))
    above += [line for _, line in read[start:]]
    if "prompt" in wanted and _is_list([row.strip() for row in above if row.strip()]):
        return Header(["prompt"], _NO_DELIMITER), iter(read)
    name = "prompt" if "prompt" in wanted else min(wanted)
    raise FileError(
        f"{source}, line {read[0][0]}: there is no header row with a {name!r} column; "
        "add one, name the columns in --template, or save plain prompts as .txt"
    )


def _is_list(rows: list[str]) -> bool:
    """In prose, commas come unevenly and before a space. A lone word on top would be a column's name."""
    counts = {len(re.findall("[,;|]", row)) for row in rows}
    are_even = len(rows) > 1 and len(counts) == 1 and counts != {0}
    tight = sum(bool(re.search(r"[,;|]\S|\t", row)) for row in rows)
    return not (are_even or 2 * tight >= len(rows) or re.fullmatch(r"\w\w+", rows[0]))


def _rows(lines: Lines, header: Header) -> Iterator[tuple[int, int, list[str] | None]]:
    """Each row's first and last line, and its cells.

    TSV and lists are often written without any quoting, so there a quote that does not pair up is text.
    """
    ahead: deque[tuple[int, str]] = deque()

    def take() -> Iterator[str]:
        while line := ahead.popleft() if ahead else next(lines, None):
            taken.append(line)
            yield line[1]

    while True:
        taken: list[tuple[int, str]] = []
        try:
            cells = next(csv.reader(take(), delimiter=header.delimiter, strict=True, skipinitialspace=header.is_padded))
        except StopIteration:
            return
        except csv.Error:
            if header.delimiter not in ("\t", _NO_DELIMITER):
                yield taken[0][0], taken[-1][0], None
                continue
            ahead.extendleft(reversed(taken[1:]))
            del taken[1:]
            cells = taken[0][1].removesuffix("\n").split(header.delimiter)
        yield taken[0][0], taken[-1][0], cells


def _may_be_rows(cell: str, header: Header) -> bool:
    """Tabs that only indent belong to the text."""
    return "\n" in cell and (header.delimiter == _NO_DELIMITER or bool(re.search(r"[^\t\n]\t", cell)))
