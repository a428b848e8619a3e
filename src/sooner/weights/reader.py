"""Finds what layers ask for in a checkpoint, however it is stored there, and hands it to a back end."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import torch

from sooner.backends.base import Backend, Matrix, MatrixSpec
from sooner.backends.block_formats import Band, BlockFormat, MatrixFormat, MixedFormat
from sooner.backends.blocks import Blocks, Rows, dequantised
from sooner.backends.quantise import BITS, GROUP, INT4
from sooner.weights.checkpoint import Checkpoint
from sooner.weights.wanted import Inventory, WantedMatrix

WEIGHT_FORMATS = {"auto": None, "float32": torch.float32, "int16": torch.int16, "int8": torch.int8, "int4": INT4}


class _Piece(NamedTuple):
    """Where one part of one expert lies."""

    weight: str
    shape: tuple[int, ...]
    bias: str
    bias_shape: tuple[int, ...]
    rows: range
    """Among the outputs of all that the tensor holds."""
    is_transposed: bool = False


class WeightReader:
    def __init__(self, checkpoint: Checkpoint, weights: str, renames: Mapping[str, str] | None = None) -> None:
        """`renames` replace parts of the stored names, in their order, to give those that layers ask for."""
        self.checkpoint = checkpoint
        self._format, self._renames = WEIGHT_FORMATS[weights], renames
        self._stored_names: dict[str, str] = {}
        self._known_bands: dict[WantedMatrix, list[Band]] = {}
        for stored in checkpoint.names:
            name = stored
            for old, new in (renames or {}).items():
                name = name.replace(old, new)
            self._stored_names[name] = stored

    def __contains__(self, name: str) -> bool:
        return name in self._stored_names

    @property
    def is_quantised(self) -> bool:
        """Whether any of the model is, as stored or once it is loaded."""
        return self._format in BITS or self.checkpoint.is_quantised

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
        """Only float32 replaces a stored quantisation: the integer formats would round it again."""
        pieces = self._bands(wanted)
        is_quantised = any(isinstance(format, BlockFormat) for _, format in pieces)
        # A router's error changes a token's experts, and no later layer evens out the head's. Both are small.
        if self._format is None or (self._format in BITS and (is_quantised or wanted.role == "router")):
            format = _joint_format(wanted, pieces) if is_quantised else pieces[0].format
            return replace(wanted.spec(format), is_exact=self._is_exact(wanted))
        return wanted.spec(torch.int8 if wanted.role == "head" and self._format == INT4 else self._format)

    def kv_type(self, wanted: WantedMatrix) -> torch.dtype:
        """The floating-point type of keys and values beside this matrix."""
        if self._format == torch.float32:
            return torch.float32
        stored = self._bands(wanted)[0].format
        return stored if isinstance(stored, torch.dtype) else self.checkpoint.kv_type

    def tensor(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        return self.checkpoint.read(self.stored_name(name), shape)

    def runs(self, wanted: WantedMatrix) -> Iterator[torch.Tensor]:
        """The kept rows in runs of floats, each valid until the next is taken."""
        return map(dequantised, self._runs(wanted, torch.float32))

    def load(self, wanted: WantedMatrix, backend: Backend) -> Matrix:
        loaded, spec = {} if backend.loaded is None else backend.loaded, self.spec(wanted)
        key = (spec, backend.description, self.checkpoint.folder, wanted)
        if key not in loaded:
            loaded[key] = backend.load_matrix(spec, self._runs(wanted, spec.dtype), self._bias(wanted))
        return loaded[key]

    def _runs(self, wanted: WantedMatrix, format: MatrixFormat) -> Iterator[Rows]:
        kept, wants_floats = wanted.kept_inputs, isinstance(format, torch.dtype)
        for piece in self._pieces(wanted):
            if piece.is_transposed:
                yield self._transposed(wanted, piece)
                continue
            for run in self._stepped(piece):
                if isinstance(run, Blocks) and not wants_floats:
                    yield run.columns(kept)
                else:
                    yield dequantised(run)[:, kept.start : kept.stop]
        if wanted.zero_rows and wants_floats:
            stored = self._bands(wanted)[0].format
            yield torch.zeros(wanted.zero_rows, len(kept), dtype=stored if isinstance(stored, torch.dtype) else None)

    def _stepped(self, piece: _Piece) -> Iterator[Rows]:
        rows, done = piece.rows, 0
        for run in self.checkpoint.read_runs(piece.weight, piece.shape, range(rows.start, rows.stop - rows.step + 1)):
            if len(own := run[-done % rows.step :: rows.step]):
                yield own
            done += len(run)

    def _transposed(self, wanted: WantedMatrix, piece: _Piece) -> torch.Tensor:
        expert, first = divmod(piece.rows.start, piece.shape[-1])
        inputs = range(expert * wanted.inputs, (expert + 1) * wanted.inputs)
        kept = inputs[wanted.kept_inputs.start : wanted.kept_inputs.stop]
        runs = map(dequantised, self.checkpoint.read_runs(piece.weight, piece.shape, kept))
        return torch.cat([run[:, first :: piece.rows.step][:, : len(piece.rows)].T.clone() for run in runs], dim=1)

    def _bias(self, wanted: WantedMatrix) -> torch.Tensor | None:
        # Where ranks share the inputs, the sum of their results must hold the bias once.
        if not wanted.has_bias or wanted.kept_inputs.start:
            return None
        pieces = list(self._pieces(wanted))
        shapes = {piece.bias: piece.bias_shape for piece in pieces}
        stored = {name: self.checkpoint.read(name, shape).float().flatten() for name, shape in shapes.items()}
        return torch.cat([stored[bias][rows.start : rows.stop : rows.step] for _, _, bias, _, rows, _ in pieces])

    def _bands(self, wanted: WantedMatrix) -> list[Band]:
        """One for each piece, as it is stored."""
        if wanted not in self._known_bands:
            pieces = self._pieces(wanted)
            self._known_bands[wanted] = [Band(len(one.rows), self.checkpoint.dtype(one.weight)) for one in pieces]
        return self._known_bands[wanted]

    def _is_exact(self, wanted: WantedMatrix) -> bool:
        """Whether a bfloat16 matrix takes the slower product that is the same on every CPU.

        In a quantised model it does, except in the layers of safetensors, which may leave much in bfloat16.
        """
        return self.is_quantised and (wanted.role != "body" or self.checkpoint.folder.is_file())

    def _is_quantised(self, name: str) -> bool:
        return name in self and isinstance(self.checkpoint.dtype(self.stored_name(name)), BlockFormat)

    def _pieces(self, wanted: WantedMatrix) -> Iterator[_Piece]:
        weight, bias = (f"{wanted.fused}{end}" for end in (("", "_bias") if wanted.experts else (".weight", ".bias")))
        is_apart = f"{wanted.parts[0].name.format(0)}.weight" in self
        is_fused = (wanted.fused is not None and weight in self) or (wanted.is_interleaved and not is_apart)
        total, experts = sum(part.outputs for part in wanted.parts), (wanted.experts,) * bool(wanted.experts)
        stored = self.stored_name
        is_transposed = wanted.is_interleaved and not self._is_quantised(weight)
        shape = (*experts, wanted.inputs, total) if is_transposed else (*experts, total, wanted.inputs)
        for expert in range(max(wanted.experts, 1)):
            held = range(expert * total, (expert + 1) * total)
            for number, (name, outputs, kept) in enumerate(wanted.parts):
                if is_fused:
                    before = sum(part.outputs for part in wanted.parts[:number])
                    own = held[number :: len(wanted.parts)] if wanted.is_interleaved else held[before:]
                    rows = own[kept.start : kept.stop]
                    yield _Piece(stored(weight), shape, stored(bias), (*experts, total), rows, is_transposed)
                else:
                    name = name.format(expert)
                    names = stored(f"{name}.weight"), stored(f"{name}.bias")
                    yield _Piece(names[0], (outputs, wanted.inputs), names[1], (outputs,), kept)


def _joint_format(wanted: WantedMatrix, pieces: list[Band]) -> MatrixFormat:
    """The one that keeps the values of all the pieces, which is float32 where nothing narrower can."""
    start, own = wanted.kept_inputs.start, pieces[: len(wanted.parts)]
    bands = [
        Band(sum(rows for rows, _ in run), format.in_runs(start) if isinstance(format, BlockFormat) else format)
        for format, run in groupby(own, lambda piece: piece.format)
    ]
    are_experts_alike = pieces == own * max(wanted.experts, 1)
    has_mixed_halves = wanted.gate and len(bands) > 1 and (len(bands) > 2 or bands[0].rows != bands[1].rows)
    if start % GROUP or not are_experts_alike or has_mixed_halves:
        return torch.float32
    bands[-1] = Band(bands[-1].rows + wanted.zero_rows, bands[-1].format)
    return MixedFormat(tuple(bands)) if len(bands) > 1 else bands[0].format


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
