"""Runs chat templates in helper processes, since Jinja's own sandbox bounds neither time nor memory."""

import io
import pickle
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from sooner.system import forks
from sooner.system.helper import Helper, HelperEndedError
from sooner.text.jinja import SECONDS, TemplateFaultError, TemplateRefusalError, TemplateWorker

__all__ = ["TemplateFaultError", "TemplateRefusalError", "compile_template", "end_helpers", "render", "start_helper"]

MOST_HELPERS = 4
STUCK_SECONDS = 60
"""A caller's object may wait for a thread, which a fork lacks, and waiting takes no CPU time."""


class _Helpers:
    """All templates and threads share them. They start when they are needed."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._turns = threading.Semaphore(MOST_HELPERS)
        self._lock = threading.Lock()
        self._idle: list[Helper] = []
        self._endings = 0

    @contextmanager
    def borrow(self) -> Iterator[Helper]:
        with self._turns:
            with self._lock:
                for dead in [helper for helper in self._idle if not helper.is_idle]:
                    self._idle.remove(dead)
                    dead.close()  # An error's traceback may hold on to it, and so leave a zombie.
                endings = self._endings
                helper = self._idle.pop() if self._idle else Helper.spawn(TemplateWorker)
            try:
                yield helper
            finally:
                with self._lock:
                    if helper.is_idle and not helper.gives_way and endings == self._endings:
                        self._idle.append(helper)
                    else:
                        helper.close()

    def end(self) -> None:
        with self._lock:
            self._endings += 1
            while self._idle:
                self._idle.pop().close()


_helpers = _Helpers()
forks.in_child(_helpers, _Helpers.forget)


def render(source: str, variables: Mapping[str, Any]) -> str:
    with _explaining_end():
        if (pickled := _pickle(variables)) is not None:
            with _helpers.borrow() as helper:
                return str(helper.call("render", source, pickled))
        with closing(Helper.fork(TemplateWorker(variables))) as helper:
            helper.ask("render", source)
            if not helper.wait(STUCK_SECONDS):
                raise TemplateFaultError(f"waited {STUCK_SECONDS} s for an object among its variables; pass plain data")
            return str(helper.answer())


def compile_template(source: str) -> None:
    """Raises TemplateFaultError if it is broken."""
    with _explaining_end(), _helpers.borrow() as helper:
        helper.call("check", source)


def start_helper() -> None:
    """Saves the first conversation the wait."""
    with _helpers.borrow():
        pass


def end_helpers() -> None:
    """The busy ones end when they have answered."""
    _helpers.end()


@contextmanager
def _explaining_end() -> Iterator[None]:
    try:
        yield
    except HelperEndedError:
        raise TemplateFaultError(
            f"did not finish in {SECONDS} s; send fewer messages, or correct the template"
        ) from None


class _StandardPickler(pickle.Pickler):
    """Refuses what a helper could rebuild only by importing the caller's code."""

    def reducer_override(self, value: Any) -> Any:
        module = (value if callable(value) else type(value)).__module__
        if module.partition(".")[0] not in sys.stdlib_module_names:
            raise pickle.PicklingError
        return NotImplemented


def _pickle(variables: Mapping[str, Any]) -> bytes | None:
    pickled = io.BytesIO()
    try:
        _StandardPickler(pickled).dump(variables)
    except Exception:  # An object may refuse in any way.
        return None
    return pickled.getvalue()
