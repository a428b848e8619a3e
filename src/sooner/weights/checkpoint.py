"""A source of a model's tensors, under transformers' names. `opening.py` finds the kind that a path needs."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, Self

import torch

from sooner.backends.block_formats import BlockFormat
from sooner.backends.blocks import Rows
from sooner.errors import ModelError, one_line
from sooner.weights.disk_table import StoredRows

FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
TYPES = FLOAT_TYPES | {"I64": torch.int64, "I32": torch.int32, "BOOL": torch.bool}
RUN_BYTES = 8 << 20


def safe_kv_type(dtype: torch.dtype, config: Mapping[str, Any]) -> torch.dtype:
    """The hidden states that drafters read are kept in the cache's type too, and Gemma's overflow float16."""
    return torch.bfloat16 if dtype == torch.float16 and str(config.get("model_type")).startswith("gemma") else dtype


class Checkpoint(ABC):
    """Opening one checks its files' headers and lengths, but reads no weights."""

    kv_type = torch.float16
    """Of the keys, values and hidden states that are kept beside quantised weights."""
    is_quantised = False

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        """Or the file, for a model that needs no folder."""
        self.stamps: list[tuple[int, ...]] = []
        """Of its files as they were opened. `fingerprint` takes samples, but no edit leaves these as they were."""
        self._opened = ExitStack()
        self._buffer = torch.empty(0, dtype=torch.uint8)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._opened.close()

    def __contains__(self, name: str) -> bool:
        return name in self.names

    @property
    @abstractmethod
    def names(self) -> Collection[str]: ...

    @abstractmethod
    def stored_type(self, name: str) -> str:
        """As the file calls it, such as "BF16"."""

    @abstractmethod
    def shape(self, name: str) -> tuple[int, ...]: ...

    @abstractmethod
    def read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        """A private copy of the tensor, in its stored type, or in float32 if that is quantised."""

    def read_runs(self, name: str, shape: tuple[int, ...], rows: range) -> Iterator[Rows]:
        """Some rows of the last dimension, in runs that are each valid until the next is taken."""
        yield self.read(name, shape).flatten(0, -2)[rows.start : rows.stop]

    def locate_rows(self, name: str) -> StoredRows:
        """Of a table that stays on disk."""
        raise ModelError(f"{name} cannot be read row by row from {self.folder}; use the model in safetensors")

    def fingerprint(self) -> str:
        """Tells these weights from others, for whatever is stored or shared."""
        raise NotImplementedError

    def spell(self, name: str) -> str:
        """What the files call this tensor, for messages."""
        return name

    def dtype(self, name: str) -> torch.dtype | BlockFormat:
        return self._allowed_type(name, TYPES)

    def require(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Checks that all these weights are there, in a type that can run and with these shapes."""
        if missing := [name for name in shapes if name not in self]:
            raise self._lacks(missing)
        for name, shape in shapes.items():
            self._check_type(name)
            self._check_shape(name, shape)

    def _open_file(self, path: Path, opened: ExitStack) -> IO[bytes]:
        file = opened.enter_context(path.open("rb"))
        status = os.fstat(file.fileno())
        self.stamps.append((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        return file

    def _read_bytes(
        self, name: str, file: IO[bytes], offset: int, row_bytes: int, rows: range
    ) -> Iterator[torch.Tensor]:
        """Runs of rows that reuse one buffer: fresh memory costs more than reading."""
        height = max(RUN_BYTES // row_bytes // 64, 1) * 64
        if len(self._buffer) < min(height, len(rows)) * row_bytes:
            self._buffer = torch.empty(max(min(height, len(rows)) * row_bytes, RUN_BYTES), dtype=torch.uint8)
        for first in rows[::height]:
            run = self._buffer[: min(height, rows.stop - first) * row_bytes]
            try:
                file.seek(offset + first * row_bytes)
                if file.readinto(run.numpy()) < len(run):  # type: ignore[attr-defined]
                    raise OSError("the file has shrunk")
            except OSError as error:
                raise self._unreadable(name, error) from None
            yield run.view(-1, row_bytes)

    def _unreadable(self, name: str, error: Exception) -> ModelError:
        return ModelError(f"cannot read {name} in {self.folder} ({one_line(error)}); download it again")

    def _check_type(self, name: str) -> None:
        self._allowed_type(name, FLOAT_TYPES)

    def _allowed_type(self, name: str, allowed: Mapping[str, torch.dtype]) -> torch.dtype:
        if (stored := self.stored_type(name)) not in allowed:
            raise ModelError(f"{self.folder} stores {name} as {stored}; use a model in bfloat16, float16 or float32")
        return allowed[stored]

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if (stored := self.shape(name)) != tuple(shape):
            raise ModelError(
                f"{name} in {self.folder} has shape {stored}, but config.json implies {tuple(shape)}; "
                "use the config.json that belongs to these weights"
            )

    def _present(self, name: str) -> str:
        if name not in self:
            raise self._lacks([name])
        return name

    def _lacks(self, names: list[str]) -> ModelError:
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        return ModelError(
            f"{self.folder} lacks the tensor {names[0]}{others}; download it again, or check its config.json"
        )
