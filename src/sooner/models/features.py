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
        self._tables: dict[int, torch.Tensor] = {}
        self._arrays: dict[int, NDArray[Any]] = {}
        """The same tables, where they can be used without PyTorch, which would take much of a small step."""

    @property
    def page_bytes(self) -> int:
        return PAGE_TOKENS * sum(map(self._width, self.layers)) * self._dtype.itemsize

    def allocate(self, pages: int) -> None:
        self._tables = {layer: self._zeros(pages * PAGE_TOKENS, self._width(layer)) for layer in self.layers}
        if self._device.type == "cpu" and (native := _NATIVE_TYPES.get(self._dtype)):
            self._arrays = {layer: table.view(native).numpy() for layer, table in self._tables.items()}

    def memory(self) -> dict[int, NDArray[np.uint8]]:
        """By layer, with a row for each page. On the CPU only."""
        tables = {layer: table.view(torch.uint8).numpy() for layer, table in self._tables.items()}
        return {layer: table.reshape(-1, PAGE_TOKENS * table.shape[1]) for layer, table in tables.items()}

    def write(self, segments: Sequence[Segment], features: Sequence[torch.Tensor]) -> None:
        slots = _slots_of(segments, shift=0)
        if self._arrays:
            for array, rows in zip(self._arrays.values(), map(host_view, features), strict=True):
                assert rows is not None
                copy_rows(rows, range(len(slots)), array, slots)
            return
        # One request's step mostly fills a run of slots, and a slice takes under half the time of an index.
        run = range(slots[0], slots[0] + len(slots))
        index = None if slots == list(run) else upload(slots, self._device)
        for table, states in zip(self._tables.values(), features, strict=True):
            if index is None:
                table[run.start : run.stop] = states
            else:
                table[index] = states.to(self._dtype)

    def move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """A target is never the source of a later pair."""
        for array in self._arrays.values():
            copy_rows(array, sources, array, targets)
        if self._tables and not self._arrays:
            slots = upload([sources, targets], self._device)
            for table in self._tables.values():
                table[slots[1]] = table[slots[0]]

    def read(self, layers: Sequence[int], segments: Sequence[Segment], shift: int) -> list[torch.Tensor]:
        """For each layer, the state `shift` places before each token of the segments, which are committed text."""
        slots = _slots_of(segments, shift)
        if self._arrays:
            return [_gather(self._arrays[layer], slots) for layer in layers]
        index = upload(slots, self._device)
        return [self._tables[layer][index] for layer in layers]

    def _zeros(self, rows: int, width: int) -> torch.Tensor:
        if self._device.type != "cpu":
            return torch.zeros((rows, width), dtype=self._dtype, device=self._device)
        return torch.from_numpy(map_zeros(rows * width * self._dtype.itemsize)).view(self._dtype).view(rows, -1)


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
