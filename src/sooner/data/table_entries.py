"""The entries of a CSV or TSV file, as spreadsheets export them."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from sooner.data.lines import Lines, undecoded
from sooner.data.record import PROMPT_KEYS, RESPONSE_KEYS, normalise_key
from sooner.errors import FileError

_DELIMITERS = ",;\t|"
_TEXT_COLUMNS = {"id", "category", "prompt", "system", "reference", "prediction", "cache_salt", *RESPONSE_KEYS}
_MAYBE_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3}|\.000)")  # Left as text, for the option's own check to refuse.
_LONGEST_CELL = 2**31 - 1


def parse_header(line: str, delimiters: str = _DELIMITERS) -> tuple[str, list[str]] | None:
    """The delimiter and the column names, if one of them names a prompt."""
    for delimiter in delimiters:
        with suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            columns = [normalise_key(cell) for cell in cells]
            if not set(columns).isdisjoint(PROMPT_KEYS):
                return delimiter, columns
    return None


def table_entries(source: str, lines: Lines, *, prefer_tabs: bool) -> Iterator[tuple[int, Any]]:
    """Each row's first line, and its cells by column or a ValueError. Titles above the header are passed over."""
    delimiters = "\t" + _DELIMITERS if prefer_tabs else _DELIMITERS
    for header_line, header_text in lines:  # noqa: B007
        if header := parse_header(header_text, delimiters):
            break
    else:
        raise FileError(f"{source} has no header row with a 'prompt' column; add one, or save plain prompts as .txt")
    delimiter, columns = header
    if repeated := [name for name in columns if name and columns.count(name) > 1]:
        raise FileError(f"{source}, line {header_line}: there are two {repeated[0]!r} columns; keep one")

    csv.field_size_limit(_LONGEST_CELL)  # The default is shorter than a long prompt.
    padded = f"{delimiter} " in header_text  # Otherwise a cell's leading spaces belong to its text.
    rows = csv.reader((text for _, text in lines), delimiter=delimiter, strict=True, skipinitialspace=padded)
    while True:
        line = header_line + rows.line_num + 1
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error:
            end = header_line + rows.line_num
            reach = f" through line {end}" if end > line else ""
            yield (
                line,
                ValueError(f"its quotes do not pair up{reach}; quote the whole cell, and double the quotes in it"),
            )
            continue
        is_header_again = [normalise_key(cell) for cell in cells] == columns
        if "".join(cells).strip() and not is_header_again:
            yield line, undecoded("".join(cells)) or _entry(columns, cells)


def _entry(columns: list[str], cells: list[str]) -> dict[str, Any] | ValueError:
    last_named = max(index for index, name in enumerate(columns) if name)
    if "".join(cells[last_named + 1 :]).strip():
        return ValueError("it has more cells than the header; put quotes around text that contains the separator")
    return {name: _parse_cell(name, cell) for name, cell in zip(columns, cells, strict=False) if name and cell.strip()}


def _parse_cell(column: str, cell: str) -> Any:
    """Cells have no types, so numbers, truth values and lists are recognised where the column can take them."""
    if column in _TEXT_COLUMNS:
        return cell
    text = cell.strip()
    if column not in ("stop", *PROMPT_KEYS) and not _MAYBE_THOUSANDS.fullmatch(text):
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
        for number_type in (int, float):
            with suppress(ValueError):
                return number_type(text.replace(",", "."))
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        if isinstance(value, list | dict):
            return value
    return cell
