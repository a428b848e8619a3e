"""Loads a model for a command, and closes it however the command ends."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from sooner.cli import signals, terminal
from sooner.cli.flags import EngineFlags
from sooner.options import Options
from sooner.signals import postponed

if TYPE_CHECKING:
    from sooner.llm import LLM


@contextmanager
def open_model(model: str, engine: EngineFlags, *, quiet: bool) -> Iterator[LLM]:
    options = {"progress": not quiet, **engine}
    Options.from_keywords(options)  # A bad option need not wait for torch.
    signals.import_torch()
    from sooner.llm import LLM

    llm = LLM(model, **options)
    try:
        if not quiet:
            terminal.note(llm.settings)
        yield llm
    finally:
        with postponed():  # A second Ctrl-C must not cost the draft store.
            llm.close()
