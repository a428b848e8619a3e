"""What the engine needs of a model."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch

from sooner.backends.base import Segment
from sooner.cache.paging import StateUse


class KeptPath(NamedTuple):
    """The nodes of a segment that became text, from the top down."""

    pages: Sequence[int]
    start: int
    nodes: Sequence[int]
    window_pages: Sequence[int] = ()
    state: StateUse | None = None
    """Its snapshots count along the nodes."""


class ExpertShare(NamedTuple):
    """How much of a step is a mixture of experts, where a further row reads further weights."""

    share: float
    """Of the bytes that one token reads."""
    experts: int
    chosen: int


class Model(ABC):
    vocab_size: int
    max_positions: int
    page_bytes: int
    window = 0
    """The widest window of the layers whose pages can be given back. 0 if there are none."""
    window_page_bytes = 0
    """Their part of `page_bytes`."""
    state_bytes = 0
    """Of one text's state, if it has recurrent layers."""
    guess_bytes = 0
    """What those keep of each guess, until the step ends."""
    short_length = sys.maxsize
    """A text that grows past this length has to be computed again from its start, as a long one."""
    expert_share: ExpertShare | None = None
    shares_prefixes = True
    """Whether its cache lies in the pages, where other requests can find it."""
    can_roll_back = True
    """Whether it can forget rejected guesses."""
    branches_below = sys.maxsize
    """The length up to which it verifies trees. Beyond it, only chains."""
    row_buckets: Sequence[int] = ()
    """Row counts up to which a pass costs about the same."""
    reads_placeholders = False
    """Whether it takes tokens that a `DeviceSampler` has drawn and not yet revealed."""

    @abstractmethod
    def allocate(self, pages: int, window_pages: int = 0) -> None:
        """Make room for the KV cache. Called once, before the first pass.

        With `window_pages`, the layers with a window get so many of their own, which every segment must then name.
        """

    def allocate_states(self, slots: int) -> None:  # noqa: B027
        """If it has `state_bytes`. Every segment and path must then name its state."""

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
