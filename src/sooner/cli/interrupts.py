"""What Ctrl-C, SIGTERM and a hang-up do at each stage of a command."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

from sooner.system.imports import without_collecting
from sooner.system.signals import STOPPING


class Terminated(BaseException):
    """Unlike Ctrl-C, this also ends a chat."""

    def __init__(self, number: int) -> None:
        self.number = number


def stopping() -> list[signal.Signals]:
    """The signals that end a command. Those that the parent has set to be ignored, as nohup does, stay so."""
    return [number for number in STOPPING if signal.getsignal(number) != signal.SIG_IGN]


def exit_status(number: int) -> int:
    return 128 + number


def unwind(number: int, frame: FrameType | None) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else Terminated(number)


def exit_at_once(number: int, frame: FrameType | None) -> NoReturn:
    os._exit(exit_status(number))


@contextmanager
def handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in stopping()}
    try:
        yield
    finally:
        for number, old_handler in previous.items():
            signal.signal(number, old_handler)


def import_torch() -> None:
    """An exception that crosses torch's import comes out as another error, or aborts the process."""
    with handled_by(exit_at_once), without_collecting():
        import torch  # noqa: F401
