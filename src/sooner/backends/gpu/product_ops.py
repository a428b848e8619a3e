"""The operations that read a matrix."""

from collections.abc import Callable
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple

import torch

from sooner.backends.base import Gate, Norm
from sooner.backends.gpu import embedding, tiles
from sooner.backends.gpu.launch import Launch
from sooner.backends.gpu.packing import GpuMatrix, Packed
from sooner.backends.gpu.product import Counted, Grouped, Operands, Workspace, multiply
from sooner.backends.gpu.recording import Activations, Buffer
from sooner.backends.gpu.row_ops import RowOps
from sooner.backends.gpu.tile_check import checked_plan


class Parted(NamedTuple):
    """A buffer whose rows are in so many parts, each of which a product takes for a row."""

    buffer: Buffer
    each: int = 1

    @property
    def tensor(self) -> torch.Tensor:
        return self.buffer.tensor.view(-1, self.buffer.tensor.shape[1] // self.each)


class ProductOps(RowOps):
    """Values that only a product reads are kept in its input type."""

    def embed(self, table: GpuMatrix) -> Activations:
        result, out = self._value("rows", table.spec.inputs)
        self.vocab_size, guesses = min(self.vocab_size, table.spec.outputs), self._guesses

        def look_up(band: Packed, first: int, described: torch.Tensor, rows: int) -> Launch:
            ids = range(-first, table.spec.outputs - first)
            return embedding.embed(described, rows, guesses, band, ids, out.tensor)

        self._steps += [partial(look_up, band, first) for band, first in _side_by_side(table)]
        return result

    def linear(self, x: Activations, matrix: GpuMatrix, norm: Norm | None = None) -> Activations:
        dtype = self._input_type(matrix.bands[0]) if matrix.spec.gated else torch.float32
        result, out = self._value(x.buffer.extent, matrix.spec.outputs, dtype)
        self._multiply(self._sources(x, norm, matrix), matrix, Parted(out))
        return result

    def add_linear(self, residual: Activations, x: Activations, matrix: GpuMatrix) -> Activations:
        assert not matrix.spec.gated
        self._multiply(self._sources(x, None, matrix), matrix, Parted(residual.buffer), adds=True)
        return residual

    @cached_property
    def _workspace(self) -> Workspace:
        return Workspace.on(self.store.device)

    def _input_type(self, band: Packed) -> torch.dtype:
        return self.store.spec.dtype if band.layout.is_quantised else band.weights.dtype

    def _sources(self, x: Activations, norm: Norm | None, matrix: GpuMatrix) -> dict[torch.dtype, Parted]:
        """In each type that a band takes. Their buffers are free again, so the product must be the next step."""
        values = {
            dtype: self.join([(x, norm)], dtype) if norm or x.buffer.tensor.dtype != dtype else x
            for dtype in dict.fromkeys(map(self._input_type, matrix.bands))
        }
        return {dtype: Parted(value.buffer) for dtype, value in values.items()}

    def _multiply(
        self,
        sources: dict[torch.dtype, Parted],
        matrix: GpuMatrix,
        out: Parted,
        grouped: Callable[[int], Grouped] | None = None,
        *,
        adds: bool = False,
    ) -> None:
        shared, chosen = self._workspace, out.each if grouped else 0

        def note(band: Packed, first: int, meets: Gate | bool) -> None:
            use = tiles.Use(self._input_type(band), out.buffer.tensor.dtype, meets, chosen)
            schedules = tiles.plan(band, use, tiles.SIZES) if band.weights.is_cpu else checked_plan(band, use, shared)

            def step(table: torch.Tensor, rows: int) -> Launch:
                counted = counted_rows(out.buffer, table, rows)
                operands = Operands(sources[use.inputs].tensor, out.tensor[:, first:], meets)
                how = tiles.schedule_for(schedules, counted.most)
                return multiply(band, operands, grouped(counted.most) if grouped else counted, how, shared)

            self._steps.append(step)

        if matrix.spec.gate and len(matrix.bands) > 1:
            note(matrix.bands[1], 0, False)
            note(matrix.bands[0], 0, matrix.spec.gate)
        else:
            for band, first in _side_by_side(matrix):
                note(band, first, adds)


def counted_rows(buffer: Buffer, table: torch.Tensor, rows: int) -> Counted:
    return Counted(table, buffer.count_at, buffer.most(rows))


def _side_by_side(matrix: GpuMatrix) -> list[tuple[Packed, int]]:
    """Each band with its first column."""
    return list(zip(matrix.bands, accumulate((band.spec.outputs for band in matrix.bands), initial=0), strict=False))
