"""`sooner list`: the models on this machine, and what can draft for them."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from sooner.cli import interrupts, terminal

if TYPE_CHECKING:
    from sooner.loading.catalogue import Entry

_DRAFTERS_SHOWN, _LONGEST_NOTE = 2, 80


def list_models(
    *, as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list, with paths and all drafters.")] = False
) -> None:
    """Show the models in the Hub's cache and in Ollama's and LM Studio's stores."""
    interrupts.import_torch()
    from sooner.loading.catalogue import read_catalogue
    from sooner.loading.pairing import find_drafters

    entries = read_catalogue()
    drafters = find_drafters(entries, entries)
    if as_json:
        terminal.write(json.dumps([_as_object(entry, drafters.get(entry, [])) for entry in entries], indent=2) + "\n")
    elif entries:
        terminal.write(_as_table(entries, drafters))
    else:
        terminal.note("there is no model in the Hub's cache, Ollama's store or LM Studio's; `sooner run` downloads one")


def _as_object(entry: Entry, drafters: Sequence[str]) -> dict[str, object]:
    name, store, path, size, _ = entry.stored
    stored = {"name": name, "store": store, "path": str(path), "bytes": size, "format": entry.format or None}
    return stored | {"kind": entry.kind, "native": bool(entry.native), "note": entry.note, "drafters": drafters}


def _as_table(entries: Sequence[Entry], drafters: Mapping[Entry, Sequence[str]]) -> str:
    headings = ["name", "store", "size", "format", "native", "drafters, or a note"]
    rows = [
        [
            *(entry.stored.name, entry.stored.store, _size(entry.stored.bytes), entry.format or "-"),
            entry.kind if entry.kind != "model" else "yes" if entry.native else "no",
            _remarks(entry.note or "", drafters.get(entry, [])),
        ]
        for entry in entries
    ]
    return terminal.table(headings, rows, labels=len(headings))


def _size(count: int) -> str:
    return "-" if not count else f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{max(count / 1e6, 1):.0f} MB"


def _remarks(note: str, drafters: Sequence[str]) -> str:
    hidden = len(drafters) - _DRAFTERS_SHOWN
    listed = ", ".join(drafters[:_DRAFTERS_SHOWN]) + f" and {hidden} more" * (hidden > 0)
    return "; ".join(filter(None, [listed, note if len(note) <= _LONGEST_NOTE else f"{note[: _LONGEST_NOTE - 3]}..."]))
