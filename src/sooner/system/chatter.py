"""Keeps what other libraries say out of an answer that is being printed. It is said afterwards instead."""

import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

_OUTPUT_DESCRIPTORS = (1, 2)


class _Hold(NamedTuple):
    applies: Callable[[], bool]
    said: list[tuple[Any, str]]
    """Each text with its stream."""


_lock = threading.RLock()  # A collection may close a stream at any moment.
_holds: dict[object, _Hold] = {}
_tapped = ExitStack()


@contextmanager
def held_back(applies: Callable[[], bool], *, to_stderr: bool = False) -> Iterator[None]:
    """Until the block ends, holds what a thread writes to stdout or stderr while `applies()` is true for it.

    The streams' own `write` is tapped, because `logging` handlers keep the stream that they were made with.
    """
    key, hold = object(), _Hold(applies, [])
    try:
        with _lock:
            if not _holds:
                for stream in (sys.stdout, sys.stderr):
                    _tap(stream)
            _holds[key] = hold
        yield
    finally:
        with _lock:
            _holds.pop(key, None)
            if not _holds:
                _tapped.close()
        with suppress(OSError, ValueError):  # It must not hide what ended the answer.
            if hold.said and not to_stderr:  # The caller has yet to end the answer's line.
                print(file=hold.said[0][0])
            for stream, text in hold.said:
                print(text, end="", file=sys.stderr if to_stderr else stream, flush=True)


def _tap(stream: Any) -> None:
    with suppress(AttributeError, TypeError):  # A stream may be None, or take no attributes.
        own = vars(stream)
        is_proxy = "write" not in own and not hasattr(type(stream), "write") and hasattr(type(stream), "__getattr__")
        # A proxy may lead each thread to a stream of its own, so it is asked anew for every text.
        write = partial(_write_through, stream) if is_proxy else stream.write
        _tapped.callback(partial(own.update, write=write) if "write" in own else partial(own.pop, "write", None))
        own["write"] = partial(_write, stream, write)


def _write(stream: Any, write: Callable[[str], int], text: str) -> int:
    with _lock:  # Otherwise a hold could end between being chosen and getting the text.
        for hold in list(_holds.values()) if isinstance(text, str) else ():
            if hold.applies():
                hold.said.append((stream, text))
                return len(text)
    return write(text)


def _write_through(proxy: Any, text: str) -> int:
    written: int = proxy.__getattr__("write")(text)
    return written


def _forget_holds() -> None:
    """In a forked child, where the threads that would end them are missing."""
    global _lock
    _lock = threading.RLock()
    for hold in _holds.values():
        hold.said.clear()  # The parent says it.
    _holds.clear()
    _tapped.close()


os.register_at_fork(after_in_child=_forget_holds)


@contextmanager
def native_output_held_back() -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """For a command, which owns its process. Within the blocks that it gives, descriptors 1 and 2 lead to a file.

    That file is copied to stderr at the end.
    """
    with ExitStack() as stack:
        try:
            real = {number: stack.enter_context(open(os.dup(number), "wb", 0)) for number in _OUTPUT_DESCRIPTORS}
            file = stack.enter_context(tempfile.TemporaryFile(buffering=0))
        except OSError:  # The answer matters more.
            real = {}

        def restore() -> None:
            for number, original in real.items():
                os.dup2(original.fileno(), number)

        @contextmanager
        def diverted() -> Iterator[None]:
            try:
                for number in real:
                    os.dup2(file.fileno(), number)
                yield
            finally:
                restore()

        try:
            yield diverted
        finally:
            restore()  # Ctrl-C may have broken off the last one.
            if real:
                with suppress(OSError):
                    file.seek(0)
                    print(file.read().decode(errors="replace"), end="", file=sys.stderr, flush=True)
