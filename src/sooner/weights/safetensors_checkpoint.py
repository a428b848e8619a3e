"""A model's tensors, read one at a time from safetensors files."""

import hashlib
import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import torch
from safetensors import SafetensorError, safe_open

from sooner.errors import ModelError, one_line
from sooner.finding.folder import explain_damage, weight_files
from sooner.weights.checkpoint import TYPES, Checkpoint
from sooner.weights.disk_table import StoredRows

_SAMPLED_BYTES = 4096


class SafetensorsCheckpoint(Checkpoint):
    def __init__(self, folder: Path, paths: Sequence[Path] = ()) -> None:
        """Without `paths`, the files are those of the model in `folder`."""
        super().__init__(folder)
        self.read_shared = lru_cache(maxsize=4)(lambda name: self.read(name, self.shape(name)))
        """A whole tensor that is needed for several runs of rows. It must not be changed."""
        self._files: dict[str, Any] = {}  # By tensor name.
        self._places: dict[str, tuple[IO[bytes], int, int]] = {}
        with ExitStack() as opened:
            for path in paths or weight_files(folder):
                file = opened.enter_context(_open(path))
                self._files.update(dict.fromkeys(file.keys(), file))
                self._places |= _locate_tensors(self._open_file(path, opened))
            opened.callback(self.read_shared.cache_clear)
            self._opened = opened.pop_all()

    @property
    def names(self) -> Collection[str]:
        return self._files.keys()

    def stored_type(self, name: str) -> str:
        return str(self._files[self._present(name)].get_slice(name).get_dtype())

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._files[self._present(name)].get_slice(name).get_shape())

    def fingerprint(self) -> str:
        """A fine-tune has its base's configuration, and may change few tensors, so the start of each is read."""
        digest = hashlib.sha256((self.folder / "config.json").read_bytes())
        for name, (file, start, end) in sorted(self._places.items()):
            file.seek(start)
            digest.update(name.encode() + file.read(min(end - start, _SAMPLED_BYTES)))
        return digest.hexdigest()

    def read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        self._check_shape(name, shape)
        try:
            tensor: torch.Tensor = self._files[name].get_tensor(name)
        except (SafetensorError, OSError) as error:
            raise self._unreadable(name, error) from None
        return tensor

    def read_runs(self, name: str, shape: tuple[int, ...], rows: range) -> Iterator[torch.Tensor]:
        self._check_shape(name, shape)
        dtype = self._allowed_type(name, TYPES)
        for run in self.read_bytes(name, shape[-1] * dtype.itemsize, rows):
            yield run.view(dtype)

    def read_bytes(self, name: str, row_bytes: int, rows: range) -> Iterator[torch.Tensor]:
        file, offset, _ = self._places[name]
        return self._read_bytes(name, file, offset, row_bytes, rows)

    def locate_rows(self, name: str) -> StoredRows:
        dtype = self._allowed_type(name, TYPES)
        return self.locate_bytes(name)._replace(decode=lambda run: run.view(dtype).float())

    def locate_bytes(self, name: str) -> StoredRows:
        """Rows that are decoded to their own bytes."""
        (rows, _), (file, start, end) = self.shape(name), self._places[name]
        return StoredRows(Path(file.name), start, rows, (end - start) // max(rows, 1), lambda run: run)


def _open(path: Path) -> Any:
    if not path.exists():
        raise ModelError(f"{path.parent} lacks the shard {path.name}; copy or download it again")
    try:
        # Pages of a mapped file would count towards peak memory beside the packed weights.
        return safe_open(path, framework="pt", backend="pread")
    except SafetensorError as error:
        raise explain_damage(path, f"is truncated or damaged ({one_line(error)})") from None
    except OSError as error:
        raise ModelError(f"cannot read {path} ({one_line(error)}); check the file and its permissions") from None


def _locate_tensors(file: IO[bytes]) -> dict[str, tuple[IO[bytes], int, int]]:
    """Where each begins and ends, from a header that safetensors has checked."""
    size = int.from_bytes(file.read(8), "little")
    header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    spans = {name: entry["data_offsets"] for name, entry in header.items()}
    return {name: (file, 8 + size + start, 8 + size + end) for name, (start, end) in spans.items()}
