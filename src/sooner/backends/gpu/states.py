"""The states of recurrent layers on the device, and the trail of their guesses."""

from collections.abc import Sequence

import torch

from sooner.backends.base import ConvolutionShape, Segment, StateShape, StateStore
from sooner.backends.gpu import convolution, delta, walks
from sooner.backends.gpu.launch import running_on
from sooner.backends.gpu.state_memory import StatePlace
from sooner.backends.memory import upload
from sooner.cache.paging import StateUse

_TRAIL_STEP = 32
"""The trail grows by so many rows. To double it would take memory that the budget has not counted."""


class GpuStateStore(StateStore):
    """Layers of one shape lie side by side, so that one launch folds them all. Nothing here waits for the device."""

    def __init__(self, shapes: Sequence[StateShape], device: torch.device) -> None:
        self.shapes, self._device = shapes, device
        self._layers: dict[StateShape, list[int]] = {}
        for layer, shape in enumerate(shapes):
            self._layers.setdefault(shape, []).append(layer)
        starts, slot_floats, trail_floats = {}, 0, 0
        for shape, layers in self._layers.items():
            state_step, trail_step = _steps(shape)
            for layer in layers:
                starts[layer] = slot_floats, trail_floats
                slot_floats, trail_floats = slot_floats + state_step, trail_floats + trail_step
        self.slot_bytes, self.trail_row_bytes = 4 * slot_floats, 4 * trail_floats
        self._slots, self._trail = (torch.zeros((0, width), device=device) for width in (slot_floats, trail_floats))
        self._addresses = addresses = torch.zeros(2, dtype=torch.int64, device=device)
        self.places = [StatePlace(addresses, *starts[at], slot_floats, trail_floats) for at in range(len(shapes))]

    def allocate(self, slots: int) -> None:
        with running_on(self._device):
            self._slots = self._slots.new_zeros((slots, self._slots.shape[1]))
            self._addresses[0].fill_(self._slots.data_ptr())
        self.reserve_trail(1)
        self.fold([StateUse(0, trail=[0])])  # Compiles the kernels.
        self.restore(0, None)

    def reserve_trail(self, rows: int) -> None:
        if rows > len(earlier := self._trail):
            with running_on(self._device):
                self._trail = earlier.new_zeros((rows + -rows % _TRAIL_STEP, earlier.shape[1]))
                self._trail[: len(earlier)] = earlier
                self._addresses[1].fill_(self._trail.data_ptr())

    def restore(self, slot: int, source: int | None) -> None:
        if source is None:
            self._slots[slot].zero_()
        else:
            self._slots[slot].copy_(self._slots[source])

    def describe(self, segments: Sequence[Segment]) -> list[int]:
        """The recurrent layers' part of a batch's table."""
        return walks.describe_walks(segments, len(self._slots), len(self._trail))

    def fold(self, uses: Sequence[StateUse]) -> None:
        with running_on(self._device):
            folds = upload(walks.describe_folds(uses, len(self._slots), len(self._trail)), self._device)
            for shape, layers in self._layers.items():
                first = self.places[layers[0]]
                if isinstance(shape, ConvolutionShape):
                    convolution.fold(folds, first, shape, len(layers), _steps(shape)).run()
                else:
                    delta.fold(folds, len(uses), first, shape, len(layers), _steps(shape)).run()


def _steps(shape: StateShape) -> tuple[int, int]:
    """A layer's floats in a slot and in a row of the trail, so padded that every layer's are aligned alike."""
    state, trail = convolution.floats(shape) if isinstance(shape, ConvolutionShape) else delta.floats(shape)
    return state + -state % 16, trail + -trail % 16
