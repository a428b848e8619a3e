"""Packs matrices for the CPU kernels."""

from collections.abc import Iterable
from functools import cache
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from sooner import _kernels
from sooner.backends.base import Gate, MatrixSpec
from sooner.backends.block_formats import CHUNK, EXPONENT, PLANES, BlockFormat, MixedFormat
from sooner.backends.blocks import Blocks, Rows
from sooner.backends.memory import Arena
from sooner.backends.quantise import INT4

FORMATS = {
    torch.float32: _kernels.Format.float32,
    torch.bfloat16: _kernels.Format.bfloat16,
    torch.float16: _kernels.Format.float16,
    torch.int16: _kernels.Format.int16,
    torch.int8: _kernels.Format.int8,
    INT4: _kernels.Format.int4,
}
_ENTRIES = {
    None: _kernels.Entry.none,
    torch.int8: _kernels.Entry.int8,
    EXPONENT: _kernels.Entry.exponent,
    torch.float16: _kernels.Entry.float16,
    torch.bfloat16: _kernels.Entry.bfloat16,
    torch.float32: _kernels.Entry.float32,
}


class Packer:
    def __init__(self, variant: _kernels.Variant, threads: int) -> None:
        self._variant, self._threads, self._arena = variant, threads, Arena()

    def load(self, spec: MatrixSpec, parts: Iterable[Rows], bias: torch.Tensor | None) -> _kernels.Matrix:
        is_mixed, specs = isinstance(spec.dtype, MixedFormat), spec.bands
        heights = [own.outputs * (1 + own.gated) for own in specs]
        biases = [None] * len(specs) if bias is None else bias.view(spec.experts, -1).split(heights, dim=1)
        bands = [self._empty(own, own_bias) for own, own_bias in zip(specs, biases, strict=True)]
        starts, done = list(accumulate(heights, initial=0)), 0
        for part in parts:
            expert, row = divmod(done, starts[-1])
            band = sum(start <= row for start in starts) - 1
            is_up, first_output = divmod(row - starts[band], specs[band].outputs)
            place = (expert, first_output, bool(is_up), self._threads)
            if isinstance(part, Blocks):
                _repack(bands[band], specs[band], part, place)
            else:
                bands[band].pack(_bytes(part), FORMATS[part.dtype], *place)
            done += len(part)
        return self._matrix(spec, bands) if is_mixed else bands[0]

    def _empty(self, spec: MatrixSpec, bias: torch.Tensor | None) -> _kernels.Matrix:
        assert not isinstance(spec.dtype, MixedFormat)
        format = _layout(spec.dtype) if isinstance(spec.dtype, BlockFormat) else FORMATS[spec.dtype]
        is_exact = spec.is_exact and spec.dtype == torch.bfloat16
        matrix = self._matrix(spec, _kernels.Format.exact_bfloat16 if is_exact else format)
        matrix.attach(self._arena.take(matrix.bytes), [] if bias is None else bias.flatten().tolist())
        return matrix

    def _matrix(
        self, spec: MatrixSpec, format: _kernels.Format | _kernels.BlockLayout | list[_kernels.Matrix]
    ) -> _kernels.Matrix:
        return _kernels.Matrix(self._variant, format, spec.outputs, spec.inputs, gate_fields(spec.gate), spec.experts)


def gate_fields(gate: Gate | None) -> tuple[_kernels.Activation, float, float]:
    return (_kernels.Activation[gate.activation], *gate[1:]) if gate else (_kernels.Activation.none, 0.0, 0.0)


@cache
def _layout(format: BlockFormat) -> _kernels.BlockLayout:
    planes = [(_ENTRIES[dtype], span) for dtype, span in (format.planes.get(name, (None, CHUNK)) for name in PLANES)]
    return _kernels.BlockLayout(_kernels.Codes[format.codes], planes, format.table)


def _repack(matrix: _kernels.Matrix, spec: MatrixSpec, rows: Blocks, place: tuple[int, int, bool, int]) -> None:
    if not (isinstance(spec.dtype, BlockFormat) and rows.inputs == spec.inputs and rows.fits(spec.dtype)):
        raise ValueError(f"these rows of {rows.stored} do not fit a matrix of {spec.dtype}")
    arrays, source = rows.arrays, _kernels.Source.planes
    if "raw" in arrays and rows.stored.name in _kernels.Source.__members__:
        arrays, source = {"codes": arrays["raw"]}, _kernels.Source[rows.stored.name]
    elif "raw" in arrays:
        from sooner.backends.gguf_planes import split_planes

        arrays = split_planes(rows.stored, arrays["raw"])
    planes = [(_bytes(arrays[name]), rows.stored.planes[name].span) if name in arrays else None for name in PLANES]
    matrix.repack(source, _bytes(arrays["codes"]), planes, rows.groups.numpy(), *place)


def _bytes(rows: torch.Tensor) -> NDArray[np.uint8]:
    return rows.contiguous().view(-1).view(torch.uint8).view(len(rows), rows.shape[1] * rows.itemsize).numpy()
