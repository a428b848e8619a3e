"""Keeps what drafters have learned across restarts: a safetensors file for each, named after it.

The header's metadata holds the format's version, the tokenizer's fingerprint, and a SHA-256 over the arrays.
"""

import hashlib
import itertools
import logging
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from sooner.errors import FileError, one_line
from sooner.files import write_atomically

logger = logging.getLogger("sooner")

FORMAT = "1"

Arrays = Mapping[str, NDArray[Any]]


@runtime_checkable
class Storable(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def remembers(self) -> bool:
        """Whether it keeps anything of finished requests. If not, its file is left alone."""

    def export_state(self) -> Arrays: ...

    def import_state(self, arrays: Arrays) -> None:
        """Raises ValueError, and adds nothing, if the arrays are malformed."""


class DraftStore:
    def __init__(self, folder: str | os.PathLike[str], tokenizer_fingerprint: str) -> None:
        self._folder = Path(folder).expanduser().absolute()  # The program may change directory before it ends.
        self._fingerprint = tokenizer_fingerprint
        self._drafters: list[Storable] = []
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
        self._drafters = list(by_name.values())
        if not self._drafters:
            logger.warning("the draft store is not used, since only recycle and a shared suffix drafter learn")
        for drafter in self._drafters:
            self._load(drafter)

    def save(self) -> None:
        """Each file is replaced in one step, so that a crash or a full disk leaves the previous one whole."""
        for drafter in self._drafters:
            self._save(drafter)

    def save_periodically(self) -> None:
        pass

    def close(self) -> None:
        self.save()

    def _load(self, drafter: Storable) -> None:
        path = self._path(drafter)
        try:
            if (arrays := self._read(path)) is not None:
                drafter.import_state(arrays)
        except ValueError as error:
            _set_aside(path, f"is damaged ({one_line(error)})")

    def _save(self, drafter: Storable) -> None:
        path = self._path(drafter)
        try:
            self._read(path)
        except (ValueError, FileError):
            _set_aside(path, "was replaced by a damaged or foreign file since it was read")
        arrays = {name: np.ascontiguousarray(array) for name, array in drafter.export_state().items()}
        metadata = {"sooner_draft_store": FORMAT, "tokenizer": self._fingerprint, "sha256": _checksum(arrays)}
        write_atomically(path, safetensors.numpy.save(arrays, metadata), mode=0o600)  # It holds users' text.

    def _path(self, drafter: Storable) -> Path:
        return self._folder / f"{drafter.name}.safetensors"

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
        digest.update(array.tobytes())
    return digest.hexdigest()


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
