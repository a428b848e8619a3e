"""The lines of a text file, whichever program saved it."""

import codecs
import io
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

from sooner.errors import FileError

STANDARD_INPUT = "-"

Lines = Iterator[tuple[int, str]]
"""Each line's number, from 1, and its text."""

_BINARY_FORMATS = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip or Excel", b"\xd0\xcf\x11\xe0": "Excel", b"PAR1": "Parquet"}
_UNDECODED = re.compile("[\0\ud800-\udfff]")


def read_lines(path: str) -> Lines:
    """Every kind of line end becomes a newline. Bytes that are not text are kept, so that their line fails alone."""
    try:
        with _open(path) as stream:
            encoding = _detect_encoding(path, stream.peek(4)[:4])
            text = io.TextIOWrapper(stream, encoding, "surrogateescape" if encoding == "utf-8" else "surrogatepass")
            try:
                for number, line in enumerate(text, 1):
                    # Joining files leaves byte-order marks within, and DOS tools end theirs with Ctrl-Z.
                    yield number, line.removeprefix("\ufeff").removesuffix("\x1a")
            finally:
                text.detach()  # Otherwise it would close standard input.
    except OSError as error:
        raise FileError(f"cannot read {describe(path)} ({error.strerror}); check the path") from None
    except UnicodeError:
        raise FileError(f"{describe(path)} is cut short or not valid {encoding.upper()}; save it as UTF-8") from None


def describe(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path


def undecoded(text: str) -> ValueError | None:
    """The fault in a line that held bytes which are not text."""
    return ValueError("it is not UTF-8 text; save the file as UTF-8") if _UNDECODED.search(text) else None


def _open(path: str) -> AbstractContextManager[io.BufferedReader]:
    if path != STANDARD_INPUT:
        return open(path, "rb")
    stream = sys.stdin.buffer
    return nullcontext(
        stream if isinstance(stream, io.BufferedReader) else io.BufferedReader(io.BytesIO(stream.read()))
    )


def _detect_encoding(path: str, start: bytes) -> str:
    for signature, name in _BINARY_FORMATS.items():
        if start.startswith(signature):
            raise FileError(f"{describe(path)} is in {name} format; unpack or export it as JSON Lines, CSV or text")
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    if 0 in start[:2]:  # Without a mark, the zero byte of an ASCII character gives UTF-16 away.
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return "utf-8"
