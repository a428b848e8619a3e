"""Keeps Ctrl-C, SIGTERM and a hang-up out of work that must not be left half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def postponed() -> Iterator[None]:
    """A signal's Python handler runs when the block is done. Only the main thread ever runs one."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: handler for number in STOPPING if is_main and callable(handler := signal.getsignal(number))}
    received: list[signal.Signals] = []
    try:
        for number in handlers:
            signal.signal(number, lambda number, frame: received.append(signal.Signals(number)))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if received:
        handlers[received[0]](received[0], None)
