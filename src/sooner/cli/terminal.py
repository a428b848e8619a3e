"""Results go to stdout and everything else to stderr. Text from models and files never controls a terminal."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from sooner.errors import FileError

_CONTROLS = [code for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"]
_HARMLESS = {code: f"\\x{code:02x}" for code in _CONTROLS} | {ord("\r"): ""}


def neutralise(text: str, stream: TextIO) -> str:
    """For a terminal, control characters are spelled out, which disarms escape sequences even if split in pieces."""
    return text.translate(_HARMLESS) if stream.isatty() else text


def has_colour(stream: TextIO) -> bool:
    from rich.console import Console

    console = Console(file=stream)
    return stream.isatty() and console.color_system is not None and not console.no_color


def write(text: str) -> None:
    """To stdout, at once and as it is."""
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise FileError(f"cannot write the output ({error.strerror}); free some space, or send it elsewhere") from None


def note(line: str) -> None:
    print(neutralise(" ".join(line.splitlines()), sys.stderr), file=sys.stderr, flush=True)


def report_error(problem: str | Exception) -> None:
    note(f"error: {problem}")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"{record.levelname.lower()}: " * (record.levelno > logging.INFO) + record.getMessage())


@contextmanager
def showing_warnings() -> Iterator[None]:
    logger, handler = logging.getLogger("sooner"), _Warnings(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
