"""The target's hidden states, kept in its pages for learned drafters."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sooner._planning import copy_rows
from sooner.backends.base import Segment
from sooner.backends.host_views import as_tensor, host_view
from sooner.backends.memory import map_zeros, upload
from sooner.cache.pages import PAGE_TOKENS, physical_slots

_NATIVE_TYPES = {torch.float32: torch.float32, torch.bfloat16: torch.uint16}
"""What `copy_rows` takes, and as which type."""


class FeatureStore:
    """Lying beside the KV, they are there after a prefix hit, and for a drafter that was skipped for a while.

    Layer i is transformers' `hidden_states[i]`: that layer's input, or past the last, the final norm's output.
    """

    def __init__(self, width: Callable[[int], int], dtype: torch.dtype, device: torch.device) -> None:
        """`width` is given a layer."""
        self.layers: list[int] = []
        self._width = width
        self._dtype = dtype
        self._device = device
        self._tables = _Tables({}, device)

    @property
    def page_bytes(self) -> int:
        return PAGE_TOKENS * sum(map(self._width, self.layers)) * self._dtype.itemsize

    def allocate(self, pages: int) -> None:
        tensors = {layer: self._zeros(pages * PAGE_TOKENS, self._width(layer)) for layer in self.layers}
        is_native = self._device.type == "cpu" and self._dtype in _NATIVE_TYPES
        self._tables = (_NativeTables if is_native else _Tables)(tensors, self._device)

    def memory(self) -> dict[int, NDArray[np.uint8]]:
        """By layer, with a row for each page. On the CPU only."""
        tables = {layer: table.view(torch.uint8).numpy() for layer, table in self._tables.tensors.items()}
        return {layer: table.reshape(-1, PAGE_TOKENS * table.shape[1]) for layer, table in tables.items()}

    def write(self, segments: Sequence[Segment], features: Sequence[torch.Tensor]) -> None:
        self._tables.write(_slots_of(segments, shift=0), features)

    def move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """A target is never the source of a later pair."""
        if self._tables.tensors:
            self._tables.move(sources, targets)

    def read(self, layers: Sequence[int], segments: Sequence[Segment], shift: int) -> list[torch.Tensor]:
        """For each layer, the state `shift` places before each token of the segments, which are committed text."""
        return self._tables.read(layers, _slots_of(segments, shift))

    def _zeros(self, rows: int, width: int) -> torch.Tensor:
        if self._device.type != "cpu":
            return torch.zeros((rows, width), dtype=self._dtype, device=self._device)
        return torch.from_numpy(map_zeros(rows * width * self._dtype.itemsize)).view(self._dtype).view(rows, -1)


class _Tables:
    """One for each layer, with a row for each slot."""

    def __init__(self, tensors: dict[int, torch.Tensor], device: torch.device) -> None:
        self.tensors, self._device = tensors, device

    def write(self, slots: list[int], features: Sequence[torch.Tensor]) -> None:
        # One request's step mostly fills a run of slots, and a slice takes under half the time of an index.
        first, end = slots[0], slots[0] + len(slots)
        index = slice(first, end) if slots == list(range(first, end)) else upload(slots, self._device)
        for table, states in zip(self.tensors.values(), features, strict=True):
            table[index] = states if isinstance(index, slice) else states.to(table.dtype)

    def move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        slots = upload([sources, targets], self._device)
        for table in self.tensors.values():
            table[slots[1]] = table[slots[0]]

    def read(self, layers: Sequence[int], slots: list[int]) -> list[torch.Tensor]:
        index = upload(slots, self._device)
        return [self.tensors[layer][index] for layer in layers]


class _NativeTables(_Tables):
    """Without PyTorch, whose calls would take much of a small step on a CPU."""

    def __init__(self, tensors: dict[int, torch.Tensor], device: torch.device) -> None:
        super().__init__(tensors, device)
        self._arrays = {layer: table.view(_NATIVE_TYPES[table.dtype]).numpy() for layer, table in tensors.items()}

    def write(self, slots: list[int], features: Sequence[torch.Tensor]) -> None:
        for array, rows in zip(self._arrays.values(), map(host_view, features), strict=True):
            assert rows is not None
            copy_rows(rows, range(len(slots)), array, slots)

    def move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for array in self._arrays.values():
            copy_rows(array, sources, array, targets)

    def read(self, layers: Sequence[int], slots: list[int]) -> list[torch.Tensor]:
        return [_gather(self._arrays[layer], slots) for layer in layers]


def _gather(table: NDArray[Any], slots: Sequence[int]) -> torch.Tensor:
    rows = np.empty((len(slots), table.shape[1]), np.float32)
    copy_rows(table, slots, rows, range(len(slots)))
    return as_tensor(rows)


def _slots_of(segments: Sequence[Segment], shift: int) -> list[int]:
    slots: list[int] = []
    for pages, start, tokens, parents, *_ in segments:
        end = start + len(parents) - shift
        slots += physical_slots(pages, range(end - len(tokens), end))
    return slots
