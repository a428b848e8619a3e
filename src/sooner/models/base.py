"""What the engine needs of a model."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch

from sooner.backends.base import Segment


class KeptPath(NamedTuple):
    """The nodes of a segment that became text, from the top down."""

    pages: Sequence[int]
    start: int
    nodes: Sequence[int]


class Model(ABC):
    vocab_size: int
    max_positions: int
    page_bytes: int
    shares_prefixes = True
    """Whether its cache lies in the pages, where other requests can find it."""
    can_roll_back = True
    """Whether it can forget rejected guesses."""
    branches_below = sys.maxsize
    """The length up to which it verifies trees. Beyond it, only chains."""
    row_buckets: Sequence[int] = ()
    """Row counts up to which a pass costs about the same."""
    reads_stand_ins = False
    """Whether it takes tokens that a `DeviceSampler` has drawn and not yet revealed."""

    @abstractmethod
    def allocate(self, pages: int) -> None:
        """Make room for the KV cache. Called once, before the first pass."""

    @abstractmethod
    def forward(self, segments: Sequence[Segment]) -> torch.Tensor:
        """Float32 logits, (outputs of all segments, vocabulary), valid until the next call."""

    @abstractmethod
    def keep(self, paths: Sequence[KeptPath]) -> None:
        """Make each path the continuation of its cached text. The other nodes are simply written over later."""

    def free(self, pages: Sequence[int]) -> None:  # noqa: B027
        """A request lost its pages. `pages` is the one list that stood for it in all calls."""

    def wait(self) -> None:  # noqa: B027
        """Until the work that was queued on a GPU is done, so that it can be timed."""

    @property
    def fault(self) -> str | None:
        """Why it can never run again, if so. Any thread may ask."""
        return None

    def close(self) -> None:  # noqa: B027
        """End the processes that it has started."""
