"""The file of a batch's results. Each is appended as it finishes, so that a run that was stopped can go on."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from sooner.errors import FileError
from sooner.files import replacing

_OPENING = b'{"number": '


class _Stored(NamedTuple):
    offset: int
    request: str
    has_failed: bool


class Results:
    """A result names its place in the batch as `number`, and what was asked as `request`."""

    def __init__(self, path: str) -> None:
        self._path = Path(path).expanduser().resolve()
        self._stored: dict[int, _Stored] = {}
        if self._path.exists() and not self._path.is_file():
            raise FileError(f"{path} is no plain file; name one as --output, or use --json for a pipe")
        with self._explaining():
            self._file = self._path.open("a+b")
            try:
                self._claim()
                self._index()
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        with suppress(OSError):  # What could not be written has been reported.
            self._file.close()

    def holds(self, number: int, request: str) -> bool:
        """A failure is tried again, since its entry may have been corrected."""
        stored = self._stored.get(number)
        if stored is None or stored.has_failed:
            return False
        if stored.request != request:
            raise FileError(
                f"result {number:,} in {self._path} is for another model, prompt or options; choose a new --output"
            )
        return True

    def add(self, number: int, request: str, result: dict[str, Any]) -> None:
        with self._explaining():
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(json.dumps({"number": number, "request": request} | result).encode() + b"\n")
            self._file.flush()
        self._stored[number] = _Stored(offset, request, bool(result["error"]))

    def put_in_order(self) -> None:
        """Failures that were tried again drop out."""
        with replacing(self._path, self._path.stat().st_mode & 0o777) as ordered:
            for _, stored in sorted(self._stored.items()):
                self._file.seek(stored.offset)
                ordered.write(self._file.readline())

    def _claim(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileError(f"another run is writing {self._path}; wait for it, or choose a new --output") from None
        except OSError:  # Some network file systems have no locks.
            pass

    def _index(self) -> None:
        offset, line = self._file.seek(0), b"\n"
        for count, line in enumerate(self._file, 1):
            try:
                if line.strip():
                    result = json.loads(line)
                    self._stored[int(result["number"])] = _Stored(offset, result["request"], bool(result["error"]))
            except (ValueError, TypeError, LookupError, RecursionError, OverflowError):
                if line.endswith(b"\n") or not _OPENING.startswith(line[: len(_OPENING)]):
                    raise FileError(
                        f"{self._path}, line {count}: it is no result of `sooner run --output`; choose a new file"
                    ) from None
                self._file.truncate(offset)  # The last run ended while writing it.
                return
            offset += len(line)
        if not line.endswith(b"\n"):
            self._file.write(b"\n")

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FileError(
                f"cannot write {self._path} ({error.strerror}); correct that, and the same command goes on"
            ) from None
