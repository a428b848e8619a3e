"""The operations that take one row at a time."""

from collections.abc import Sequence

import torch

from sooner.backends.base import Norm, Rope
from sooner.backends.gpu.recording import Activations, Buffer, Recording
from sooner.backends.gpu.rows import Placement, place, rotate


class RowOps(Recording):
    def join(self, parts: Sequence[tuple[Activations, Norm | None]], dtype: torch.dtype = torch.float32) -> Activations:
        result, out = self._value(parts[0][0].buffer.extent, sum(x.width for x, _ in parts), dtype)
        column = 0
        for x, norm in parts:
            self._place(x.buffer, out, Placement(x.width, column, norm and self._on_device(norm)))
            column += x.width
        return result

    def rotations(self, rope: Rope) -> Activations:
        result, out = self._value("rows", 2 * len(rope.inverse_frequencies))
        frequencies = torch.tensor(rope.inverse_frequencies, dtype=torch.float32, device=self.store.device)
        self._steps.append(lambda table, rows: rotate(table, rows, frequencies, float(rope.scale), out.tensor))
        return result

    def select_outputs(self, x: Activations) -> Activations:
        result, out = self._value("outputs", x.width)
        self._place(x.buffer, out, Placement(x.width, selects_outputs=True))
        return result

    def _place(self, source: Buffer, out: Buffer, how: Placement) -> None:
        self._steps.append(
            lambda table, rows: place(table, out.count_at, out.most(rows), source.tensor, out.tensor, how)
        )
