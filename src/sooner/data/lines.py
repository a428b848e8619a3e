"""The lines of a text file, whichever program saved it."""

import codecs
import functools
import io
import logging
import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from typing import cast

from sooner.errors import FileError

logger = logging.getLogger("sooner")

STANDARD_INPUT = "-"
SAMPLE_BYTES = 8 * 2**20

Lines = Iterator[tuple[int, str]]
"""Each line's number, from 1, and its text."""

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")

_UTFS = ["utf_8", "utf_16", "utf_32"]
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_BINARY_FORMATS = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip or Excel", b"\xd0\xcf\x11\xe0": "Excel", b"PAR1": "Parquet"}
_UNDECODED = re.compile("[\0\ud800-\udfff]")


def read_lines(path: str) -> Lines:
    """Every kind of line end becomes a newline. Bytes that are not text are kept, so that their line fails alone."""
    try:
        with nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else open(path, "rb", buffering=0) as file:
            stream = io.BufferedReader(cast(io.RawIOBase, getattr(file, "raw", file)), SAMPLE_BYTES)
            try:
                text = io.TextIOWrapper(stream, _encoding(describe(path), stream), "surrogateescape")
                for number, line in enumerate(text, 1):
                    # Joining files leaves byte-order marks within, and DOS tools end theirs with Ctrl-Z.
                    yield number, line.removeprefix("\ufeff").removesuffix("\x1a")
            finally:
                stream.detach()  # Otherwise it would close standard input.
    except OSError as error:
        raise FileError(f"cannot read {describe(path)} ({error.strerror}); check the path") from None
    except UnicodeError:
        raise FileError(f"{describe(path)} is cut short or is not text; save it as UTF-8") from None


def read_text(path: str) -> str:
    text = "".join(line for _, line in read_lines(os.path.expanduser(path)))
    if fault := undecoded(text):
        raise FileError(f"{describe(path)}: {fault}")
    return text


def describe(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path


def undecoded(text: str) -> ValueError | None:
    """The fault in a line that held bytes which are not text."""
    fault = "it is not UTF-8 text, or holds a NUL character; save the file as UTF-8, without any"
    return ValueError(fault) if _UNDECODED.search(text) else None


def _encoding(source: str, stream: "io.BufferedReader[io.RawIOBase]") -> str:
    from charset_normalizer import from_bytes

    sample = stream.peek()
    if name := next((name for start, name in _BINARY_FORMATS.items() if sample.startswith(start)), None):
        raise FileError(f"{source} is in {name} format; unpack or export it as JSON Lines, CSV or text")
    if len(sample) == SAMPLE_BYTES or not stream.seekable():  # More may follow, so the last character may be cut.
        sample = sample[: next((end for end in range(len(sample), 0, -4) if sample[end - 1] < 0x80), 0)]
    # Any bytes pass for Windows-1252, so one bad byte would garble a whole file that is known to be Unicode.
    allowed = _UTFS if source.lower().endswith(JSON_SUFFIXES) or sample.startswith(_MARKS) else [*_UTFS, "cp1252"]
    # Its scores for how natural a text looks are turned off: they refuse, or misread, short prompts such as "€5".
    match = from_bytes(
        sample, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=allowed, preemptive_behaviour=False
    ).best()
    if match is None:
        return "utf_8"  # The lines that are not then fail alone.
    if match.encoding == "cp1252":
        _warn_once(f"{source} is not UTF-8, and is read as Windows-1252; if letters look wrong, save it as UTF-8")
    return match.encoding


_warn_once = functools.cache(logger.warning)
