"""Results go to stdout and everything else to stderr. Text from models and files never controls a terminal."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TextIO

from sooner.errors import FileError

if TYPE_CHECKING:
    from rich.progress import Progress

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


def table(headings: Sequence[str], rows: Sequence[Sequence[str]], labels: int = 1) -> str:
    """Aligned columns: `labels` of text, then figures. No cell is ever cut or wrapped."""
    from rich.cells import cell_len

    cells = [[neutralise(" ".join(cell.split()), sys.stdout) for cell in row] for row in (headings, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def pad(column: int, cell: str) -> str:
        padding = " " * (widths[column] - cell_len(cell))
        return cell + padding if column < labels else padding + cell

    return "".join("  ".join(pad(*pair) for pair in enumerate(row)).rstrip() + "\n" for row in cells)


def progress_bar(is_wanted: bool) -> "Progress":
    """On stderr, if that is a terminal."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    return Progress(
        *(TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
        speed_estimate_period=600,
        disable=not (is_wanted and sys.stderr.isatty()),
    )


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
