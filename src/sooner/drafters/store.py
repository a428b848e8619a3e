"""Keeps what drafters have learned across restarts: a safetensors file for each, named after it.

The header's metadata holds the format's version, the tokenizer's fingerprint, and a SHA-256 over the arrays.
A save adds what is new to what the file holds by then, so that engines can share a folder.
"""

import hashlib
import itertools
import logging
import os
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol, runtime_checkable

import filelock
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from sooner.drafters.base import Arrays
from sooner.errors import FileError, one_line
from sooner.system.files import write_atomically

logger = logging.getLogger("sooner")

FORMAT = "1"
SAVE_SECONDS = 20
LOCK_SECONDS = 20


class Journal(Protocol):
    """What a drafter has learned since its last save. The saving thread calls these while steps go on."""

    def collect(self) -> bool:
        """Fix what the next `merge` adds, and say whether there is anything. That of a failed save is included."""

    def merge(self, stored: Arrays | None) -> Arrays | None:
        """The file's new content, or None if it lacks nothing. Raises ValueError if `stored` is malformed."""

    def mark_saved(self) -> None: ...


@runtime_checkable
class Storable(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def remembers(self) -> bool:
        """Whether it keeps anything of finished requests. If not, its file is left alone."""

    def start_journal(self) -> Journal:
        """It gets what the drafter knows now and what it learns later, but nothing from `import_state`."""

    def import_state(self, arrays: Arrays) -> None:
        """Raises ValueError, and adds nothing, if the arrays are malformed."""


class DraftStore:
    def __init__(self, folder: str | os.PathLike[str], tokenizer_fingerprint: str) -> None:
        self._folder = Path(folder).expanduser().absolute()  # The program may change directory before it ends.
        self._fingerprint = tokenizer_fingerprint
        self._journals: dict[Path, Journal] = {}
        self._saving = threading.Lock()
        self._closing = threading.Event()
        self._saver = threading.Thread(target=self._keep_saving, name="sooner-draft-store", daemon=True)
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds users' text.
            tempfile.TemporaryFile(dir=self._folder).close()
        except OSError as error:
            raise FileError(
                f"cannot keep a draft store in {folder} ({error.strerror}); choose another folder"
            ) from None

    def load(self, drafters: Iterable[object]) -> None:
        """Restore those of `drafters` that can be stored.

        A damaged file is set aside with a warning; one from another tokenizer or a later release is refused.
        """
        by_name = {drafter.name: drafter for drafter in drafters if isinstance(drafter, Storable) and drafter.remembers}
        if not by_name:
            logger.warning("the draft store is not used, since only recycle and a shared suffix drafter learn")
        for name, drafter in by_name.items():
            path = self._folder / f"{name}.safetensors"
            self._journals[path] = drafter.start_journal()
            # Release 0.1 gave each replica a folder of its own. Those are older, and are only read.
            for source in (*sorted(self._folder.glob(f"replica-*/{path.name}")), path):
                with _setting_aside_if_damaged(source):
                    if (arrays := self._read(source)) is not None:
                        drafter.import_state(arrays)

    def save_periodically(self) -> None:
        """On a thread of its own, until `close`."""
        self._saver.start()

    def save(self) -> None:
        """Each file is replaced in one step, so that a crash or a full disk leaves the previous one whole."""
        failures = []
        with self._saving:
            for path, journal in self._journals.items():
                try:
                    self._save(path, journal)
                except FileError as failure:
                    failures.append(failure)
        if failures:
            raise failures[0]

    def close(self) -> None:
        self._closing.set()
        if threading.current_thread() is self._saver:  # The garbage collector closes an engine in any thread.
            threading.Thread(target=self.save, daemon=False).start()
            return
        if self._saver.is_alive():
            self._saver.join()
        self.save()

    def _keep_saving(self) -> None:
        reported = None
        while not self._closing.wait(SAVE_SECONDS):
            try:
                self.save()
                reported = None
            except Exception as error:  # Such as a lack of space or memory, which may pass.
                if one_line(error) != reported:
                    reported = one_line(error)
                    logger.warning("the draft store will be saved later: %s", reported)

    def _save(self, path: Path, journal: Journal) -> None:
        if not journal.collect():
            return
        with self._taking_turn():
            if (merged := self._merge(path, journal)) is not None:
                arrays = {name: np.ascontiguousarray(array) for name, array in merged.items()}
                metadata = {"sooner_draft_store": FORMAT, "tokenizer": self._fingerprint, "sha256": _checksum(arrays)}
                write_atomically(path, safetensors.numpy.save(arrays, metadata), mode=0o600)  # It holds users' text.
            journal.mark_saved()

    def _merge(self, path: Path, journal: Journal) -> Arrays | None:
        with _setting_aside_if_damaged(path):
            return journal.merge(self._read(path))
        return journal.merge(None)

    @contextmanager
    def _taking_turn(self) -> Iterator[None]:
        """Among all engines that use the folder. The system frees the lock of one that is killed."""
        try:
            with filelock.FileLock(self._folder / ".lock", timeout=LOCK_SECONDS, mode=0o600):
                yield
        except filelock.Timeout:
            raise FileError(
                f"cannot save to {self._folder}, which another engine has held for {LOCK_SECONDS} s; resume or end it"
            ) from None
        except OSError as error:
            raise FileError(
                f"cannot lock {self._folder} ({one_line(error)}); check its permissions and space"
            ) from None

    def _read(self, path: Path) -> Arrays | None:
        try:
            with safe_open(path, framework="numpy", backend="pread") as file:
                metadata = file.metadata() or {}
                self._check_origin(path, metadata)
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except FileNotFoundError:
            return None
        except OSError as error:
            raise FileError(f"cannot read {path} ({one_line(error)}); check its permissions") from None
        except (SafetensorError, TypeError, AttributeError) as error:  # The last two, for types that NumPy lacks.
            raise ValueError(error) from None
        if metadata.get("sha256") != _checksum(arrays):
            raise ValueError("its checksum is wrong")
        return arrays

    def _check_origin(self, path: Path, metadata: Mapping[str, str]) -> None:
        version = metadata.get("sooner_draft_store")
        if version is None:
            raise FileError(f"{path} is not a draft store; choose another folder")
        if version != FORMAT:
            raise FileError(f"{path} has format {version!r}, and this release reads {FORMAT}; upgrade Sooner")
        if metadata.get("tokenizer") != self._fingerprint:
            raise FileError(f"{path} was made with another tokenizer; give this model a draft store of its own")


def _checksum(arrays: Arrays) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.str} {array.shape}\n".encode())
        digest.update(array.ravel().view(np.uint8).data)
    return digest.hexdigest()


@contextmanager
def _setting_aside_if_damaged(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        _set_aside(path, f"is damaged ({one_line(error)})")


def _set_aside(path: Path, problem: str) -> None:
    names = (path.with_name(f"{path.name}.set-aside-{number}") for number in itertools.count(1))
    kept = next(name for name in names if not name.exists())
    try:
        path.rename(kept)
    except FileNotFoundError:  # Another process was quicker.
        return
    except OSError as error:
        raise FileError(f"{path} {problem} and cannot be moved ({error.strerror}); remove it") from None
    logger.warning("%s %s; it is kept as %s, and not used", path, problem, kept.name)
