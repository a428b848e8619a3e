"""Loads a model for a command, and closes it however the command ends."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from sooner.cli import interrupts, terminal
from sooner.cli.flags import EngineFlags
from sooner.options import Options
from sooner.system.signals import postponed

if TYPE_CHECKING:
    from sooner.llm import LLM
    from sooner.loading.assembly import Assembly

Loaded = TypeVar("Loaded", "LLM", "Assembly")


def open_model(model: str, engine: EngineFlags, *, quiet: bool) -> AbstractContextManager[LLM]:
    options = _check_and_import(engine, quiet=quiet)
    from sooner.llm import LLM

    return _announced(LLM(model, **options), quiet=quiet)


def open_engine(model: str, engine: EngineFlags) -> AbstractContextManager[Assembly]:
    """For commands that step the engine themselves."""
    options = _check_and_import(engine, quiet=False)
    from sooner.loading.assembly import assemble

    return _announced(assemble(model, Options.from_keywords(options)), quiet=False)


def _check_and_import(engine: EngineFlags, *, quiet: bool) -> dict[str, Any]:
    options = {"progress": not quiet, **engine}
    Options.from_keywords(options)  # A bad option need not wait for torch.
    interrupts.import_torch()
    return options


@contextmanager
def _announced(loaded: Loaded, *, quiet: bool) -> Iterator[Loaded]:
    try:
        if not quiet:
            terminal.note(loaded.settings)
        yield loaded
    finally:
        with postponed():  # A second Ctrl-C must not cost the draft store.
            loaded.close()
