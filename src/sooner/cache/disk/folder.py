"""The store's files, under a size limit that holds for all engines on the folder together."""

import errno
import fcntl
import logging
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from sooner.cache.disk.entries import Bytes, Entry, file_bytes
from sooner.errors import OptionError

logger = logging.getLogger("sooner")

SUBFOLDER = "sooner-kv"
LEDGER, UNFINISHED = "size", "unfinished"
LOCK_SECONDS = 5.0
PAUSE_SECONDS = 10.0
"""Nothing is written for so long after a write has failed."""
_BLOCK = 4096
_KEPT_SHARE = 0.9
"""Eviction lists all files, so it makes room for many."""
_SPARED_BYTES, _SPARED_SHARE = 1 << 30, 0.05
"""The lesser of these stays free on the disk."""


class _Rank(NamedTuple):
    """The lowest goes first. A text marks all its pages with one time, so a page never goes before those after it."""

    used: int
    earliness: int


class Folder:
    """Any thread may read, and one writes. Once it is made, nothing here raises an OSError."""

    def __init__(self, given: str | os.PathLike[str], limit: int) -> None:
        self.given = Path(given).expanduser().absolute()
        self.limit = limit
        self._path = self.given / SUBFOLDER
        self._warned: dict[str, object] = {}
        self._paused_until = 0.0
        self._refused = _Rank(0, 0)
        try:
            self._create()
        except (FileExistsError, NotADirectoryError):
            raise OptionError(f"kv_store needs {self._path} to be a folder of your own; choose another") from None
        except OSError as error:
            self._report_failure(error)

    def has(self, entry: Entry) -> bool:
        return os.path.isfile(f"{self._path}/{entry.name}")

    def read(self, entry: Entry, parts: Sequence[Bytes]) -> bool:
        """A damaged entry is removed."""
        path = self._path / entry.name
        try:
            with _opened(path, os.O_RDONLY | os.O_NONBLOCK) as descriptor:
                if os.fstat(descriptor).st_uid == os.geteuid() and entry.read(descriptor, parts):
                    return True
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.EMFILE, errno.ENFILE):  # Evicted just now, or no fault of its own.
                return False
        self._warn_once("the KV store in %s has damaged entries; their tokens are computed again")
        with suppress(OSError):
            path.unlink()
        return False

    def touch(self, entry: Entry, used: int) -> None:
        with suppress(OSError):
            if (path := self._path / entry.name).stat().st_mtime_ns < used:
                os.utime(path, ns=(used, used))

    def write(self, entry: Entry, content: Bytes, used: int) -> None:
        """Unless only entries that rank higher could make room. The checksum stands in for an fsync."""
        rank, size = _Rank(used, -entry.place), _on_disk(file_bytes(len(content)))
        if time.monotonic() < self._paused_until or (rank.used == self._refused.used and rank <= self._refused):
            return
        self._change(lambda ledger: self._write(ledger, entry, content, rank, size))

    def tidy(self) -> None:
        """Counts afresh, and applies a limit that was lowered."""
        self._change(lambda ledger: _record(ledger, self._evict(0, _Rank(2**63, 0))))

    def _write(self, ledger: int, entry: Entry, content: Bytes, rank: _Rank, size: int) -> None:
        total = _recorded(ledger)
        if total is None or total + size > self._capacity(total):
            _record(ledger, total := self._evict(size, rank))
        if total + size > (capacity := self._capacity(total)):
            self._refused = rank
            if capacity < self.limit:
                raise OSError(errno.ENOSPC, "the disk is nearly full")
            self._warn_once("the KV store in %s is too small for the texts in use; raise kv_store_gb")
            return
        _record(ledger, total + size)  # First, so that a kill leaves the count too high, which the next eviction mends.
        unfinished, path = self._path / UNFINISHED, self._path / entry.name
        try:
            with open(unfinished, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                entry.write(file, content)
            with suppress(FileNotFoundError):  # What it replaces may have been used since.
                rank = rank._replace(used=max(rank.used, path.stat().st_mtime_ns))
            os.utime(unfinished, ns=(rank.used, rank.used))
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)

    def _capacity(self, total: int) -> int:
        disk = shutil.disk_usage(self._path)
        return min(self.limit, total + disk.free - min(_SPARED_BYTES, int(_SPARED_SHARE * disk.total)))

    def _evict(self, needed: int, below: _Rank) -> int:
        """Returns the size of what is left."""
        files = sorted(self._listed())
        total = sum(size for _, size, _ in files)
        if total + needed > (capacity := self._capacity(total)):
            for rank, size, name in files:
                if total + needed <= _KEPT_SHARE * capacity or rank >= below:
                    break
                (self._path / name).unlink(missing_ok=True)
                total -= size
        return total

    def _listed(self) -> Iterator[tuple[_Rank, int, str]]:
        with os.scandir(self._path) as files:
            for file in files:
                if (entry := Entry.named(file.name)) and file.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        status = file.stat()
                        yield _Rank(status.st_mtime_ns, -entry.place), _on_disk(status.st_size), file.name

    def _change(self, action: Callable[[int], None]) -> None:
        """One engine at a time. `action` gets the ledger, which is the lock and holds the size of all entries."""
        try:
            self._create()
            with _opened(self._path / LEDGER, os.O_RDWR | os.O_CREAT) as ledger:
                _lock(ledger)
                try:
                    (self._path / UNFINISHED).unlink(missing_ok=True)  # A killed writer's.
                    action(ledger)
                finally:
                    fcntl.flock(ledger, fcntl.LOCK_UN)  # Closing would leave it to a child that was forked meanwhile.
        except OSError as error:
            self._report_failure(error)

    def _create(self) -> None:
        self.given.mkdir(0o700, parents=True, exist_ok=True)
        self._path.mkdir(0o700, exist_ok=True)
        status = self._path.lstat()
        if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
            raise FileExistsError(errno.EEXIST, f"{SUBFOLDER} is a link, or another user's")
        if status.st_mode & 0o077:
            self._path.chmod(status.st_mode & 0o700)

    def _report_failure(self, error: OSError) -> None:
        self._paused_until = time.monotonic() + PAUSE_SECONDS
        self._warn_once("cannot write to the KV store in %s (%s); it misses what is computed meanwhile", error.strerror)

    def _warn_once(self, message: str, *details: object) -> None:
        if self._warned.setdefault(message, mine := object()) is mine:
            logger.warning(message, self.given, *details)


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags | os.O_NOFOLLOW, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _lock(descriptor: int) -> None:
    deadline = time.monotonic() + LOCK_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.002)
    raise OSError(errno.EBUSY, "another engine keeps it locked")


def _recorded(ledger: int) -> int | None:
    digits = os.pread(ledger, 20, 0)
    return int(digits) if digits.isdigit() else None


def _record(ledger: int, total: int) -> None:
    os.pwrite(ledger, b"%020d" % total, 0)


def _on_disk(size: int) -> int:
    return size + -size % _BLOCK
