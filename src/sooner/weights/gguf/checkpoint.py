"""The tensors of a GGUF file, as transformers names and arranges them. Rows are moved, and never rounded."""

import hashlib
import math
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from pathlib import Path

import torch

from sooner.backends.block_formats import BlockFormat
from sooner.backends.blocks import Blocks, Rows, dequantised
from sooner.backends.gguf_types import GGUF_FORMATS
from sooner.backends.quantise import GROUP
from sooner.errors import ModelError
from sooner.weights.checkpoint import FLOAT_TYPES, Checkpoint, safe_kv_type
from sooner.weights.disk_table import StoredRows
from sooner.weights.gguf.model import GgufModel, inconsistent, read_model, unsupported
from sooner.weights.gguf.views import View

_SAMPLED_BYTES = 4096


class GgufCheckpoint(Checkpoint):
    def __init__(self, path: Path, model: GgufModel | None = None) -> None:
        super().__init__(path)
        self._header, settings, self._names, self._views = model = model or read_model(path)
        self.kv_type, self.is_quantised = safe_kv_type(torch.float16, settings), model.is_quantised
        with ExitStack() as opened:
            self._files = {file: self._open_file(file, opened) for file in self._header.files}
            self._opened = opened.pop_all()

    @property
    def names(self) -> Collection[str]:
        return self._views.keys()

    def spell(self, name: str) -> str:
        return self._views[name].source if name in self else self._names.spell(name)

    def stored_type(self, name: str) -> str:
        return self._views[self._present(name)].info.type

    def shape(self, name: str) -> tuple[int, ...]:
        return self._views[self._present(name)].shape

    def dtype(self, name: str) -> torch.dtype | BlockFormat:
        view = self._views[self._present(name)]
        if view.values is not None:
            return torch.int64
        if (kind := view.info.type) in FLOAT_TYPES:
            return FLOAT_TYPES[kind]
        if kind not in GGUF_FORMATS or (view.rows and len(view.shape) == 1):
            raise unsupported(self.folder, f"the tensor {view.source} in {kind}")
        if not view.columns:
            return GGUF_FORMATS[kind]
        if view.column_run % GROUP:
            raise unsupported(self.folder, f"heads of {view.column_run} columns in {kind} ({view.source})")
        return GGUF_FORMATS[kind].in_runs(view.column_run)

    def fingerprint(self) -> str:
        """Of the whole header, which holds the tokenizer too, and of each tensor's start, middle and end."""
        digest, tensors = hashlib.sha256(), self._header.tensors.values()
        first = self._header.files[0]
        spans = [(first, 0, min((one.offset for one in tensors if one.file == first), default=first.stat().st_size))]
        for _, _, file, offset, size in tensors:
            taken = min(size, _SAMPLED_BYTES)
            spans += [(file, offset + (size - taken) * halves // 2, taken) for halves in range(3)]
        for file, offset, size in spans:
            self._files[file].seek(offset)
            digest.update(self._files[file].read(size))
        return digest.hexdigest()

    def read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        self._check_shape(name, shape)
        view = self._views[name]
        if view.values is not None:
            return torch.tensor(view.values, dtype=torch.int64)
        if view.rows and len(shape) == 1:
            whole = next(self._decoded(name, view, self._stored_rows(name, view, range(1))))
            tensor = dequantised(whole)[0, view.rows(shape[0])]
        else:
            runs = self.read_runs(name, shape, range(math.prod(shape[:-1])))
            tensor = torch.cat([dequantised(run).clone() for run in runs]).view(shape)
        return view.restore(tensor.float()) if view.restore else tensor

    def read_runs(self, name: str, shape: tuple[int, ...], rows: range) -> Iterator[Rows]:
        self._check_shape(name, shape)
        view = self._views[name]
        return self._decoded(name, view, (self._reordered_rows if view.rows else self._stored_rows)(name, view, rows))

    def locate_rows(self, name: str) -> StoredRows:
        view = self._views[name]
        kind = view.info.type

        def decode(run: torch.Tensor) -> torch.Tensor:
            return (
                run.view(FLOAT_TYPES[kind]).float() if kind in FLOAT_TYPES else Blocks.from_gguf(kind, run).dequantise()
            )

        return StoredRows(view.info.file, view.info.offset, view.shape[0], view.row_bytes, decode)

    def _stored_rows(self, name: str, view: View, rows: range) -> Iterator[torch.Tensor]:
        return self._read_bytes(name, self._files[view.info.file], view.info.offset, view.row_bytes, rows)

    def _reordered_rows(self, name: str, view: View, rows: range) -> Iterator[torch.Tensor]:
        assert view.rows
        places = view.rows(view.shape[0])[rows.start : rows.stop]
        gathered, first = torch.empty(len(places), view.row_bytes, dtype=torch.uint8), int(places.min())
        for run in self._stored_rows(name, view, range(first, int(places.max()) + 1)):
            [targets] = torch.where((places >= first) & (places < first + len(run)))
            gathered.numpy()[targets] = run.numpy()[places[targets] - first]
            first += len(run)
        yield gathered

    def _decoded(self, name: str, view: View, runs: Iterator[torch.Tensor]) -> Iterator[Rows]:
        dtype, columns = self.dtype(name), view.columns(view.shape[-1]) if view.columns else None
        for run in runs:
            if isinstance(dtype, torch.dtype):
                yield run.view(dtype) if columns is None else run.view(dtype)[:, columns]
            else:
                blocks = Blocks.from_gguf(view.info.type, run)
                yield blocks if columns is None else blocks.gather_groups(columns[::GROUP] // GROUP)

    def _check_type(self, name: str) -> None:
        self.dtype(name)

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if (stored := self.shape(name)) != tuple(shape):
            cause = f"{self.spell(name)} gives shape {stored}, where its metadata implies {tuple(shape)}"
            raise inconsistent(self.folder, cause)

    def _lacks(self, names: list[str]) -> ModelError:
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        return inconsistent(self.folder, f"it lacks the tensor {self.spell(names[0])}{others}")
