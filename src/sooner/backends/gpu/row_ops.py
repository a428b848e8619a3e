"""The operations that take each row by itself. They read values of any type, and give float32."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from sooner.backends.base import SIGMOID, Gate, Norm, Rope
from sooner.backends.gpu.launch import Launch
from sooner.backends.gpu.recording import Activations, Buffer, Recording
from sooner.backends.gpu.rows import Placement, compare, convolve_blocks, gate_rows, place, rotate


class RowOps(Recording):
    def join(self, parts: Sequence[tuple[Activations, Norm | None]], dtype: torch.dtype = torch.float32) -> Activations:
        result, out = self._value(parts[0][0].buffer.extent, sum(x.width for x, _ in parts), dtype)
        column = 0
        for x, norm in parts:
            self._place(x.buffer, out, Placement(x.width, column, norm and self._on_device(norm)))
            column += x.width
        return result

    def columns(self, x: Activations, first: int, width: int) -> Activations:
        return self._placed(x, Placement(width, first_source=first))

    def add(self, x: Activations, y: Activations, norm: Norm | None = None, factor: float = 1.0) -> Activations:
        x = self.join([(x, None)]) if x is y else self._widened(x)
        self._place(y.buffer, x.buffer, Placement(x.width, 0, norm and self._on_device(norm), factor=factor, adds=True))
        return x

    def scale(self, x: Activations, factor: float) -> Activations:
        result = self._overwritten(x)
        self._place(x.buffer, result.buffer, Placement(x.width, factor=factor))
        return result

    def cap(self, x: Activations, limit: float) -> Activations:
        result = self._overwritten(x)
        self._place(x.buffer, result.buffer, Placement(x.width, limit=limit))
        return result

    def multiply(self, x: Activations, partner: Activations, gate: Gate) -> Activations:
        result = self._overwritten(x)
        self._for_rows(gate_rows, (x.buffer, partner.buffer, result.buffer), x.width, 1, gate)
        return result

    def weigh(self, x: Activations, scores: Activations) -> Activations:
        result = self._overwritten(x)
        self._for_rows(gate_rows, (scores.buffer, x.buffer, result.buffer), x.width, x.width // scores.width, SIGMOID)
        return result

    def repeat(self, x: Activations, streams: int) -> Activations:
        return self._placed(x, Placement(x.width, parts=streams, repeats=True))

    def norm_streams(self, x: Activations, streams: int, norm: Norm) -> Activations:
        return self._placed(x, Placement(x.width // streams, norm=self._on_device(norm), parts=streams))

    def sum_streams(self, x: Activations, streams: int, factor: float = 1.0) -> Activations:
        return self._placed(x, Placement(x.width // streams, sources=streams, factor=factor))

    def compare_streams(self, x: Activations, y: Activations, streams: int) -> Activations:
        result, out = self._value(x.buffer.extent, streams)
        self._for_rows(compare, (x.buffer, y.buffer, out), x.width // streams, streams)
        return result

    def convolve_blocks(
        self, x: Activations, own_weights: Activations, weights: torch.Tensor, block_rows: int
    ) -> Activations:
        result, out = self._value(x.buffer.extent, x.width)
        shared, groups = self._floats(weights), own_weights.width // len(weights)
        self._for_rows(convolve_blocks, (x.buffer, own_weights.buffer, out), shared, groups, block_rows)
        return result

    def rotations(self, rope: Rope) -> Activations:
        short = rope.inverse_frequencies
        result, out = self._value("rows", 2 * len(short))
        both = torch.tensor([short, rope.long_frequencies or short], dtype=torch.float32, device=self.store.device)
        self._steps.append(lambda table, rows: rotate(table, rows, both, float(rope.scale), rope.shift, out.tensor))
        return result

    def select_outputs(self, x: Activations) -> Activations:
        result, out = self._value("outputs", x.width)
        self._place(x.buffer, out, Placement(x.width, selects_outputs=True))
        return result

    def _widened(self, x: Activations) -> Activations:
        return x if x.buffer.tensor.dtype == torch.float32 else self.join([(x, None)])

    def _overwritten(self, x: Activations) -> Activations:
        """Where a result may go in place of `x`."""
        return x if x.buffer.tensor.dtype == torch.float32 else self._value(x.buffer.extent, x.width)[0]

    def _placed(self, x: Activations, how: Placement) -> Activations:
        result, out = self._value(x.buffer.extent, how.width * how.parts)
        self._place(x.buffer, out, how)
        return result

    def _place(self, source: Buffer, out: Buffer, how: Placement) -> None:
        self._for_rows(place, (source, out), how)

    def _for_rows(self, launch: Callable[..., Launch], buffers: Sequence[Buffer], *details: Any) -> None:
        """Those of the last buffer."""
        out = buffers[-1]
        self._steps.append(
            lambda table, rows: launch(table, out.count_at, out.most(rows), *(one.tensor for one in buffers), *details)
        )
