"""Appends traffic to a JSON Lines file, in the form that `replay` and the other readers take."""

import json
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sooner.errors import FileError
from sooner.text.substitutes import mended

logger = logging.getLogger("sooner")

Record = Callable[[dict[str, Any]], None]


class Recorder:
    def __init__(self, path: str) -> None:
        self._path = path
        self._is_failing = False
        try:
            # It holds users' text.
            self._file = os.open(os.path.expanduser(path), os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
            size = os.fstat(self._file).st_size
            if size and os.pread(self._file, 1, size - 1) != b"\n":
                os.write(self._file, b"\n")
        except OSError as error:
            raise FileError(f"cannot record to {path} ({error.strerror}); choose another file") from None

    def write(self, entry: dict[str, Any]) -> None:
        """A full disk costs this entry, and neither the request nor the entries before it."""
        line, size = json.dumps(mended(entry)).encode() + b"\n", os.fstat(self._file).st_size
        with suppress(OSError):
            if os.write(self._file, line) == len(line):
                self._is_failing = False
                return
            os.ftruncate(self._file, size)
        if not self._is_failing:
            logger.warning("cannot write to %s, so traffic is not being recorded; free some space", self._path)
        self._is_failing = True

    def close(self) -> None:
        os.close(self._file)
