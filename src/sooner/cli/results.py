"""The file of a batch's results. Each is appended as it finishes, so that a run that was stopped can go on."""

import fcntl
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from sooner.errors import FileError
from sooner.files import replacing

Key = tuple[int, int]

_OPENING = b'{"number": '


class _Stored(NamedTuple):
    offset: int
    request: str


class Results:
    """A result names its entry as `number`, its place within that as `reply`, and what was asked as `request`."""

    def __init__(self, path: str) -> None:
        self._path = Path(path).expanduser().resolve()
        self._stored: dict[Key, _Stored] = {}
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

    @property
    def is_resumed(self) -> bool:
        return bool(self._stored)

    def holds(self, key: Key) -> bool:
        return key in self._stored

    def check(self, requests: Iterable[tuple[Key, str]]) -> None:
        """That each result answers one of these."""
        matched = {key for key, request in requests if key in self._stored and self._stored[key].request == request}
        if strangers := self._stored.keys() - matched:
            raise FileError(
                f"result {min(strangers)[0]:,} in {self._path} is for another model, prompt or options; "
                "choose a new --output"
            )

    def add(self, key: Key, request: str, result: dict[str, Any]) -> None:
        line = json.dumps({"number": key[0], "reply": key[1], "request": request} | result)
        with self._explaining():
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(line.encode() + b"\n")
            self._file.flush()
        self._stored[key] = _Stored(offset, request)

    def put_in_order(self) -> None:
        """The failures of earlier runs drop out."""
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
        """Failures are passed over, and so tried again: their entries may have been corrected."""
        offset, line = self._file.seek(0), b"\n"
        for count, line in enumerate(self._file, 1):
            try:
                if line.strip():
                    result = json.loads(line)
                    key, stored = (int(result["number"]), int(result["reply"])), _Stored(offset, result["request"])
                    if not result["error"]:
                        self._stored[key] = stored
            except (ValueError, TypeError, LookupError, RecursionError, OverflowError) as error:
                is_cut_short = isinstance(error, json.JSONDecodeError) and not line.endswith(b"\n")
                if not (is_cut_short and _OPENING.startswith(line[: len(_OPENING)])):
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
