"""The tokens themselves, kept beside their KV for a model that looks up n-grams."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sooner.backends.base import Segment
from sooner.cache.pages import PAGE_TOKENS, physical_slots


class RecentTokens:
    """Lying in the pages, they are there after a prefix hit, and follow a tree's path as its keys do."""

    page_bytes = 4 * PAGE_TOKENS

    def __init__(self, length: int) -> None:
        self._length = length

    def allocate(self, pages: int) -> None:
        self._tokens = np.zeros(pages * PAGE_TOKENS, np.int32)

    def memory(self) -> NDArray[np.uint8]:
        return self._tokens.view(np.uint8).reshape(-1, self.page_bytes)

    def move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._tokens[list(targets)] = self._tokens[list(sources)]

    def add(self, segments: Sequence[Segment]) -> NDArray[np.int64]:
        """For each token: itself, then those before it on its path, and -1 before the text."""
        return np.concatenate([*map(self._add, segments)])

    def _add(self, segment: Segment) -> NDArray[np.int64]:
        first, new = max(segment.start - self._length, 0), len(segment.tokens)
        slots = physical_slots(segment.pages, range(first, segment.start + len(segment.parents)))
        self._tokens[slots[-new:]] = segment.tokens
        # Place 0 is before the text, and follows itself.
        tokens, cached = np.array([-1, *self._tokens[slots]], np.int64), segment.start - first
        before = np.array([0, *range(cached), *(parent + cached + 1 for parent in segment.parents)])
        places = [np.arange(len(tokens) - new, len(tokens))]
        while len(places) < self._length:
            places.append(before[places[-1]])
        return tokens[np.stack(places, axis=1)]
