"""The native back end's memory for recurrent layers."""

from collections.abc import Sequence

import numpy as np

from sooner import _kernels
from sooner.backends.base import ConvolutionShape, StateShape, StateStore
from sooner.backends.memory import map_zeros
from sooner.cache.paging import StateUse


class CpuStateStore(StateStore):
    def __init__(self, shapes: Sequence[StateShape], variant: _kernels.Variant, threads: int) -> None:
        self.shapes, self._variant, self._threads = shapes, variant, threads
        layers = [(*shape, 0, 0, 0, 0) if isinstance(shape, ConvolutionShape) else (0, 0, *shape) for shape in shapes]
        self.native = _kernels.StateStore(layers)
        self.slot_bytes, self.trail_row_bytes = 4 * self.native.slot_floats, 4 * self.native.trail_floats
        self._trail = np.empty(0, np.float32)

    def allocate(self, slots: int) -> None:
        memory = map_zeros(slots * self.slot_bytes).view(np.float32)
        self.native.attach_states(memory)
        self._slots = memory.reshape(slots, -1)
        self.memory = self._slots.view(np.uint8)

    def reserve_trail(self, rows: int) -> None:
        if rows * self.trail_row_bytes > self._trail.nbytes:
            earlier, self._trail = self._trail, map_zeros(2 * rows * self.trail_row_bytes).view(np.float32)
            self._trail[: len(earlier)] = earlier
            self.native.attach_trail(self._trail)

    def restore(self, slot: int, source: int | None) -> None:
        self._slots[slot] = 0 if source is None else self._slots[source]

    def fold(self, uses: Sequence[StateUse]) -> None:
        self.native.fold(self._variant, uses, self._threads)
