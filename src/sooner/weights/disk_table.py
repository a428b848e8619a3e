"""A table that is too large for memory, whose rows are read from its files when they are needed."""

import bisect
import itertools
import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from sooner.errors import ModelError, one_line


class StoredRows(NamedTuple):
    """Where a tensor's rows lie."""

    path: Path
    offset: int
    rows: int
    row_bytes: int
    decode: Callable[[torch.Tensor], torch.Tensor]
    """From a row of bytes for each to float32."""


class DiskTable:
    """The system's cache keeps the rows that are in use. A mapped file would count as the process's own memory."""

    def __init__(self, parts: Sequence[StoredRows]) -> None:
        """The parts follow one another, and are all of one type."""
        self._parts, self._starts = parts, [0, *itertools.accumulate(part.rows for part in parts)]
        self._files: dict[Path, int] = {}
        for path in {part.path for part in parts}:
            self._files[path] = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._files[path])

    def read(self, rows: Sequence[int]) -> torch.Tensor:
        places, size = [*map(self._locate, rows)], self._parts[0].row_bytes
        try:
            # Asked for all at once, the rows that are not cached come from the disk side by side.
            for file, offset in places if hasattr(os, "posix_fadvise") else ():
                os.posix_fadvise(file, offset, size, os.POSIX_FADV_WILLNEED)
            stored = bytearray().join([os.pread(file, size, offset) for file, offset in places])
            if len(stored) < size * len(rows):
                raise OSError("the file has shrunk")
        except OSError as error:
            raise ModelError(f"cannot read the table in {self._parts[0].path} ({one_line(error)})") from None
        return self._parts[0].decode(torch.frombuffer(stored, dtype=torch.uint8).view(len(rows), size))

    def _locate(self, row: int) -> tuple[int, int]:
        number = bisect.bisect(self._starts, row) - 1
        part = self._parts[number]
        return self._files[part.path], part.offset + (row - self._starts[number]) * part.row_bytes
