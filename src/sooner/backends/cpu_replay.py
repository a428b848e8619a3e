"""Runs a recorded program on a batch, through memory that it shares with Python."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from sooner import _kernels
from sooner.backends.base import (
    Segment,
)
from sooner.backends.cpu_recorder import Buffer, Exchange
from sooner.backends.memory import map_zeros


class _SharedRows:
    """Memory for a value that Python writes or reads."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self._reserve(64)  # Rows take memory only once they are written, and to move them costs milliseconds.

    def view(self, rows: int) -> torch.Tensor:
        if rows not in self._views:
            if rows > len(self._tensor):
                self._reserve(2 * rows)
            self._views[rows] = self._tensor[:rows]
        return self._views[rows]

    def _reserve(self, rows: int) -> None:
        width = self.buffer.width
        stride = width + -width % _kernels.ROW_PADDING
        self.memory: NDArray[np.float32] = map_zeros(4 * rows * stride).view(np.float32)
        self._tensor = torch.from_numpy(self.memory).view(rows, stride)[:, :width]
        self._views: dict[int, torch.Tensor] = {}


class Replay:
    def __init__(
        self,
        program: _kernels.Program,
        inputs: Sequence[Buffer],
        results: Sequence[Buffer],
        exchanges: Sequence[Exchange],
        threads: int,
    ) -> None:
        self.program, self._exchanges = program, exchanges
        buffers = {buffer.index: buffer for buffer in (*inputs, *results, *(one.buffer for one in exchanges))}
        self._shared = {index: _SharedRows(buffer) for index, buffer in buffers.items()}
        self._inputs, self._results = ([one.index for one in group] for group in (inputs, results))
        self._threads = threads

    def __call__(self, segments: Sequence[Segment], /, *inputs: torch.Tensor) -> list[torch.Tensor]:
        tokens = outputs = 0
        for segment in segments:
            tokens += len(segment.tokens)
            outputs += segment.outputs
        views = {index: one.view(outputs if one.buffer.per_output else tokens) for index, one in self._shared.items()}
        for index, rows in zip(self._inputs, inputs, strict=True):
            views[index].copy_(rows)

        def exchange(number: int) -> None:
            buffer, function = self._exchanges[number]
            function(views[buffer.index])

        bindings = [(index, shared.memory) for index, shared in self._shared.items()]
        self.program.run(segments, bindings, self._threads, exchange if self._exchanges else None)
        return [views[index] for index in self._results]
