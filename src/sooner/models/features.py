"""The target's hidden states, kept in its pages for learned drafters."""

from collections.abc import Sequence

import torch

from sooner.backends.base import Segment
from sooner.backends.memory import map_zeros
from sooner.cache.pages import PAGE_TOKENS, physical_slots


class FeatureStore:
    """Lying beside the KV, they are there after a prefix hit, and for a drafter that was skipped for a while.

    Layer i is transformers' `hidden_states[i]`: that layer's input, or past the last, the final norm's output.
    """

    def __init__(self, width: int, dtype: torch.dtype) -> None:
        self.layers: list[int] = []
        self._width = width
        self._dtype = dtype
        self._tables: dict[int, torch.Tensor] = {}

    @property
    def page_bytes(self) -> int:
        return len(self.layers) * PAGE_TOKENS * self._width * self._dtype.itemsize

    def allocate(self, pages: int) -> None:
        size = pages * PAGE_TOKENS * self._width * self._dtype.itemsize
        self._tables = {
            layer: torch.from_numpy(map_zeros(size)).view(self._dtype).view(-1, self._width) for layer in self.layers
        }

    def write(self, segments: Sequence[Segment], features: Sequence[torch.Tensor]) -> None:
        slots = _slots_of(segments, shift=0)
        for table, rows in zip(self._tables.values(), features, strict=True):
            table[slots] = rows.to("cpu", self._dtype)

    def move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for table in self._tables.values():
            table[list(targets)] = table[list(sources)]

    def read(self, layers: Sequence[int], segments: Sequence[Segment], shift: int) -> list[torch.Tensor]:
        """For each layer, the state `shift` places before each token of the segments, which are committed text."""
        slots = _slots_of(segments, shift)
        return [self._tables[layer][slots] for layer in layers]


def _slots_of(segments: Sequence[Segment], shift: int) -> torch.Tensor:
    slots: list[int] = []
    for pages, start, tokens, parents, _ in segments:
        end = start + len(parents) - shift
        slots += physical_slots(pages, range(end - len(tokens), end))
    return torch.tensor(slots)
