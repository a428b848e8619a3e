"""A forward pass, recorded once as steps over static buffers."""

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from sooner.backends.base import Norm
from sooner.backends.gpu import batch, product
from sooner.backends.gpu.chips import Chip
from sooner.backends.gpu.launch import Call, Launch
from sooner.backends.gpu.store import GpuKvStore

Extent = Literal["table", "rows", "outputs", "partials", "runs"]
"""What a buffer has a row for."""


@dataclass(eq=False)
class Buffer:
    extent: Extent
    tensor: torch.Tensor
    """Its padding stays zero, so that products need no mask."""

    @property
    def count_at(self) -> int:
        return int(batch.OUTPUTS.value if self.extent == "outputs" else batch.ROWS.value)

    def most(self, rows: int) -> int:
        return min(rows, len(self.tensor))


@dataclass(frozen=True)
class Activations:
    buffer: Buffer
    width: int


class Recording:
    """What every class of operations builds on. A step is given the batch's table and the most rows it may have."""

    def __init__(self, store: GpuKvStore, guesses: torch.Tensor, programs: int, chip: Chip) -> None:
        self.store = store
        self.buffers: list[Buffer] = []
        self.inputs: list[Activations] = []
        self.vocab_size = sys.maxsize
        self.table = self._buffer("table", 1, torch.int32)
        self._guesses, self._chip = guesses, chip
        self._programs = programs
        """About as many as the device runs at once."""
        self._steps: list[Callable[[torch.Tensor, int], Launch | Call]] = []
        self._unused: defaultdict[tuple[Extent, int, torch.dtype], list[Buffer]] = defaultdict(list)
        self._scratches: dict[object, Buffer] = {}

    def launches(self, rows: int) -> list[Launch | Call]:
        """For batches of up to `rows`, on the buffers as they are now."""
        return [step(self.table.tensor, rows) for step in self._steps]

    def input(self, width: int) -> Activations:
        self.inputs.append(Activations(self._buffer("rows", product.padded(width), torch.float32), width))
        return self.inputs[-1]

    def exchange(self, x: Activations, function: Callable[[torch.Tensor], None]) -> Activations:
        buffer = x.buffer
        self._steps.append(lambda _, rows: Call(function, buffer.tensor[: buffer.most(rows)]))
        return x

    def _on_device(self, norm: Norm) -> Norm:
        return Norm(self._floats(norm.weight), float(norm.epsilon))

    def _floats(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy, since Triton would compile anew for a slice that is not aligned."""
        return tensor.to(self.store.device, torch.float32, copy=True, memory_format=torch.contiguous_format)

    def _value(self, extent: Extent, width: int, dtype: torch.dtype = torch.float32) -> tuple[Activations, Buffer]:
        """Steps hold the buffer alone, so that it serves again once the model drops the value."""
        unused = self._unused[extent, width, dtype]
        value = Activations(unused.pop() if unused else self._buffer(extent, product.padded(width), dtype), width)
        weakref.finalize(value, unused.append, value.buffer)
        return value, value.buffer

    def _scratch(self, purpose: object, extent: Extent, width: int, dtype: torch.dtype) -> Buffer:
        """One for all layers."""
        if (key := (purpose, extent, width, dtype)) not in self._scratches:
            self._scratches[key] = self._buffer(extent, width, dtype)
        return self._scratches[key]

    def _buffer(self, extent: Extent, width: int, dtype: torch.dtype) -> Buffer:
        self.buffers.append(Buffer(extent, torch.zeros((0, width), dtype=dtype, device=self.store.device)))
        return self.buffers[-1]
