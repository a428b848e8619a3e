"""A model's tensors, read one at a time from safetensors files."""

import hashlib
import json
from collections.abc import Iterator, KeysView, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, Self

import torch
from safetensors import SafetensorError, safe_open

from sooner.errors import ModelError, one_line
from sooner.weights.folder import explain_damage, weight_files

_WEIGHT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_TYPES = _WEIGHT_TYPES | {"I64": torch.int64, "I32": torch.int32, "BOOL": torch.bool}
RUN_BYTES = 8 << 20
_SAMPLED_BYTES = 4096


class Checkpoint:
    """Opening checks every shard's header and length, but reads no tensor."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[str, Any] = {}  # By tensor name.
        self._places: dict[str, tuple[IO[bytes], int, int]] = {}
        self._buffer = torch.empty(0, dtype=torch.uint8)
        with ExitStack() as opened:
            for path in weight_files(folder):
                file = opened.enter_context(_open(path))
                self._files.update(dict.fromkeys(file.keys(), file))
                self._places |= _locate_tensors(opened.enter_context(path.open("rb")))
            self._opened = opened.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._opened.close()

    def __contains__(self, name: str) -> bool:
        return name in self._files

    @property
    def names(self) -> KeysView[str]:
        return self._files.keys()

    def dtype(self, name: str) -> torch.dtype:
        return self._stored_type(name, _TYPES)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._header(name).get_shape())

    def fingerprint(self) -> str:
        """A fine-tune has its base's configuration, and may change few tensors, so the start of each is read."""
        digest = hashlib.sha256((self.folder / "config.json").read_bytes())
        for name, (file, start, end) in sorted(self._places.items()):
            file.seek(start)
            digest.update(name.encode() + file.read(min(end - start, _SAMPLED_BYTES)))
        return digest.hexdigest()

    def require(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Checks that all these weights are there, in a floating-point type and with these shapes."""
        if missing := [name for name in shapes if name not in self]:
            raise self._lacks(missing)
        for name, shape in shapes.items():
            self._stored_type(name, _WEIGHT_TYPES)
            self._check_shape(name, shape)

    def read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        """A private copy of the tensor, in its stored type."""
        self._check_shape(name, shape)
        try:
            tensor: torch.Tensor = self._files[name].get_tensor(name)
        except (SafetensorError, OSError) as error:
            raise self._unreadable(name, error) from None
        return tensor

    def read_runs(self, name: str, shape: tuple[int, ...], rows: range) -> Iterator[torch.Tensor]:
        """Some rows of the last dimension, in runs that reuse one buffer: fresh memory costs more than reading."""
        self._check_shape(name, shape)
        dtype, (file, offset, _) = self.dtype(name), self._places[name]
        row_bytes = shape[-1] * dtype.itemsize
        height = max(RUN_BYTES // row_bytes // 64, 1) * 64
        if len(self._buffer) < height * row_bytes:
            self._buffer = torch.empty(max(height * row_bytes, RUN_BYTES), dtype=torch.uint8)
        for first in rows[::height]:
            run = self._buffer[: min(height, rows.stop - first) * row_bytes]
            try:
                file.seek(offset + first * row_bytes)
                if file.readinto(run.numpy()) < len(run):  # type: ignore[attr-defined]
                    raise OSError("the file has shrunk")
            except OSError as error:
                raise self._unreadable(name, error) from None
            yield run.view(dtype).view(-1, shape[-1])

    def _unreadable(self, name: str, error: Exception) -> ModelError:
        return ModelError(f"cannot read {name} in {self.folder} ({one_line(error)}); download it again")

    def _header(self, name: str) -> Any:
        if name not in self:
            raise self._lacks([name])
        return self._files[name].get_slice(name)

    def _stored_type(self, name: str, allowed: Mapping[str, torch.dtype]) -> torch.dtype:
        stored = self._header(name).get_dtype()
        if stored not in allowed:
            raise ModelError(f"{self.folder} stores {name} as {stored}; use a model in bfloat16, float16 or float32")
        return allowed[stored]

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if (stored := self.shape(name)) != tuple(shape):
            raise ModelError(
                f"{name} in {self.folder} has shape {stored}, but config.json implies {tuple(shape)}; "
                "use the config.json that belongs to these weights"
            )

    def _lacks(self, names: list[str]) -> ModelError:
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        return ModelError(
            f"{self.folder} lacks the tensor {names[0]}{others}; download it again, or check its config.json"
        )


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
