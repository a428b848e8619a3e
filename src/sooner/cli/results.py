"""The file of a batch's results. Each is appended as it finishes, so that a run that was stopped can go on."""

import fcntl
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sooner.errors import FileError
from sooner.system.files import replacing

Key = tuple[int, int]

FORMAT = 2
"""Results of format 1 do not name theirs."""
_KINDS = {"request": str, "text": str, "finish_reason": str, "token_ids": list, "prompt_token_ids": list}
_OPENING = b'{"number": '


class Results:
    """A result names its entry as `number`, its place within that as `reply`, and what was asked as `request`.

    Of several for one reply, the last counts. Nothing is overwritten until the file is put in order.
    """

    def __init__(self, path: str) -> None:
        self._path = Path(path).expanduser().resolve()
        self._offsets: dict[Key, int] = {}
        self.cut_lengths: set[int] = set()
        """Of the answers in format 1 that were cut short."""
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
        return bool(self._offsets)

    def read(self, key: Key) -> dict[str, Any] | None:
        if key not in self._offsets:
            return None
        with self._explaining():
            self._file.seek(self._offsets[key])
            return dict(json.loads(self._file.readline()))

    def check(self, keys: Iterable[Key]) -> None:
        """That each result is among these."""
        if strangers := self._offsets.keys() - set(keys):
            raise FileError(
                f"result {min(strangers)[0]:,} in {self._path} is for another model, prompt or options; "
                "choose a new --output"
            )

    def add(self, key: Key, result: dict[str, Any]) -> None:
        line = json.dumps({"number": key[0], "reply": key[1]} | result)
        with self._explaining():
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(line.encode() + b"\n")
            self._file.flush()
        self._offsets[key] = offset

    def forget(self, key: Key) -> None:
        self._offsets.pop(key, None)

    def put_in_order(self) -> None:
        """The failures of earlier runs drop out."""
        with replacing(self._path, self._path.stat().st_mode & 0o777) as ordered:
            for _, offset in sorted(self._offsets.items()):
                self._file.seek(offset)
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
                    self._note(json.loads(line), offset)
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

    def _note(self, result: dict[str, Any], offset: int) -> None:
        """Failures are passed over, and so tried again: their entries may have been corrected."""
        key = int(result["number"]), int(result["reply"])
        if result.get("format", 1) > FORMAT:
            raise FileError(f"{self._path} was written by a later release; upgrade Sooner, or choose a new --output")
        if result["error"]:
            return
        if any(not isinstance(result[name], kind) for name, kind in _KINDS.items()):
            raise TypeError
        self._offsets[key] = offset
        if "format" not in result and result["finish_reason"] == "length":
            self.cut_lengths.add(len(result["token_ids"]))

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FileError(
                f"cannot write {self._path} ({error.strerror}); correct that, and the same command goes on"
            ) from None
