"""Finds what layers ask for in a checkpoint, however it is stored there, and hands it to a back end."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from sooner.backends.base import Backend, Matrix, MatrixSpec
from sooner.backends.quantise import BITS, INT4
from sooner.weights.checkpoint import Checkpoint
from sooner.weights.wanted import Inventory, WantedMatrix

WEIGHT_FORMATS = {"auto": None, "float32": torch.float32, "int8": torch.int8, "int4": INT4}


class _Piece(NamedTuple):
    """Where one part of one expert lies."""

    weight: str
    shape: tuple[int, ...]
    bias: str
    bias_shape: tuple[int, ...]
    rows: range
    """Among the outputs of all that the tensor holds."""


class WeightReader:
    def __init__(self, checkpoint: Checkpoint, weights: str, renames: Mapping[str, str] | None = None) -> None:
        """`renames` replace parts of the stored names, in their order, to give those that layers ask for."""
        self.checkpoint = checkpoint
        self._format, self._renames = WEIGHT_FORMATS[weights], renames
        self._stored_names: dict[str, str] = {}
        for stored in checkpoint.names:
            name = stored
            for old, new in (renames or {}).items():
                name = name.replace(old, new)
            self._stored_names[name] = stored

    def __contains__(self, name: str) -> bool:
        return name in self._stored_names

    def with_format(self, weights: str) -> "WeightReader":
        return WeightReader(self.checkpoint, weights, self._renames)

    def stored_name(self, name: str) -> str:
        return self._stored_names.get(name, name)

    def shapes(self, inventory: Inventory) -> dict[str, tuple[int, ...]]:
        """Of all the stored tensors that are asked for."""
        shapes = {self.stored_name(name): shape for name, shape in inventory.tensors.items()}
        for wanted in inventory.matrices:
            for piece in self._pieces(wanted):
                shapes[piece.weight] = piece.shape
                if wanted.has_bias:
                    shapes[piece.bias] = piece.bias_shape
        return shapes

    def spec(self, wanted: WantedMatrix) -> MatrixSpec:
        # A router's error changes a token's experts, and no later layer evens out the head's. Both are small.
        if self._format is None or (wanted.role == "router" and self._format in BITS):
            return wanted.spec(self._stored_type(wanted))
        return wanted.spec(torch.int8 if wanted.role == "head" and self._format == INT4 else self._format)

    def kv_type(self, wanted: WantedMatrix) -> torch.dtype:
        """Beside this matrix. Quantising keys and values would cost accuracy and save little."""
        return torch.float32 if self._format == torch.float32 else self._stored_type(wanted)

    def tensor(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        return self.checkpoint.read(self.stored_name(name), shape)

    def runs(self, wanted: WantedMatrix) -> Iterator[torch.Tensor]:
        """The kept rows in runs, each valid until the next is taken."""
        columns = slice(wanted.kept_inputs.start, wanted.kept_inputs.stop)
        for name, shape, _, _, rows in self._pieces(wanted):
            if wanted.is_interleaved:
                expert, first = divmod(rows.start, shape[-1])
                inputs = range(expert * wanted.inputs, (expert + 1) * wanted.inputs)[columns]
                runs = self.checkpoint.read_runs(name, shape, inputs)
                yield torch.cat([run[:, first :: rows.step][:, : len(rows)].T.clone() for run in runs], dim=1)
            else:
                yield from (run[:, columns] for run in self.checkpoint.read_runs(name, shape, rows))
        if wanted.zero_rows:
            yield torch.zeros(wanted.zero_rows, len(wanted.kept_inputs), dtype=self._stored_type(wanted))

    def load(self, wanted: WantedMatrix, backend: Backend) -> Matrix:
        loaded, spec = {} if backend.loaded is None else backend.loaded, self.spec(wanted)
        key = (spec, backend.description, self.checkpoint.folder, wanted)
        if key not in loaded:
            loaded[key] = backend.load_matrix(spec, self.runs(wanted), self._bias(wanted))
        return loaded[key]

    def _bias(self, wanted: WantedMatrix) -> torch.Tensor | None:
        # Where ranks share the inputs, the sum of their results must hold the bias once.
        if not wanted.has_bias or wanted.kept_inputs.start:
            return None
        pieces = list(self._pieces(wanted))
        shapes = {piece.bias: piece.bias_shape for piece in pieces}
        stored = {name: self.checkpoint.read(name, shape).float().flatten() for name, shape in shapes.items()}
        return torch.cat([stored[bias][rows.start : rows.stop : rows.step] for _, _, bias, _, rows in pieces])

    def _stored_type(self, wanted: WantedMatrix) -> torch.dtype:
        return self.checkpoint.dtype(next(self._pieces(wanted)).weight)

    def _pieces(self, wanted: WantedMatrix) -> Iterator[_Piece]:
        weight, bias = (f"{wanted.fused}{end}" for end in (("", "_bias") if wanted.experts else (".weight", ".bias")))
        is_fused = wanted.is_interleaved or (wanted.fused is not None and weight in self)
        total, experts = sum(part.outputs for part in wanted.parts), (wanted.experts,) * bool(wanted.experts)
        shape = (*experts, wanted.inputs, total) if wanted.is_interleaved else (*experts, total, wanted.inputs)
        stored = self.stored_name
        for expert in range(max(wanted.experts, 1)):
            held = range(expert * total, (expert + 1) * total)
            for number, (name, outputs, kept) in enumerate(wanted.parts):
                if is_fused:
                    before = sum(part.outputs for part in wanted.parts[:number])
                    own = held[number :: len(wanted.parts)] if wanted.is_interleaved else held[before:]
                    yield _Piece(stored(weight), shape, stored(bias), (*experts, total), own[kept.start : kept.stop])
                else:
                    name = name.format(expert)
                    names = stored(f"{name}.weight"), stored(f"{name}.bias")
                    yield _Piece(names[0], (outputs, wanted.inputs), names[1], (outputs,), kept)


@dataclass(frozen=True)
class Loader:
    """The supplier of a model that is to run."""

    reader: WeightReader
    backend: Backend
    on_loaded: Callable[[int], object] = lambda size: None
    """Is told the size of each matrix."""

    def matrix(self, wanted: WantedMatrix) -> Matrix:
        matrix = self.reader.load(wanted, self.backend)
        self.on_loaded(self.reader.spec(wanted).bytes)
        return matrix

    def tensor(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        return self.reader.tensor(name, shape).float()
