"""The interface between the engine and anything that guesses tokens."""

from __future__ import annotations

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from sooner.sampling.params import SamplingParams
from sooner.tree import ROOT, DraftTree

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

    from sooner.cache.pages import PagePool
    from sooner.drafters.fixed_text import FixedText
    from sooner.models.features import FeatureStore
    from sooner.sampling.policy import Policy
    from sooner.sampling.sampler import Row, Sampler

Arrays: TypeAlias = Mapping[str, "NDArray[Any]"]
"""What a drafter has learned, in the form in which it is stored."""


@dataclass(eq=False, slots=True)
class DraftContext:
    """A request as drafters see it: one hashable object for the request's whole life. Read it, never change it."""

    id: int
    tokens: list[int]
    """The prompt, then the output so far. It only grows."""
    prompt_length: int
    params: SamplingParams = field(default_factory=SamplingParams)
    seed: int = 0
    prediction: Sequence[int] = ()
    """The tokens of `params.prediction`."""
    pages: list[int] = field(default_factory=list)
    """The request's KV pages."""
    free_slots: int = 0
    """The room in them after `tokens`, for guesses. It is at least `max_nodes`."""
    max_nodes: int = 0
    """The most nodes that this step can verify; more are pruned."""
    max_depth: int = 0
    """The longest path that this step can use; longer ones are pruned."""
    min_prob: float = 0.0
    """Nodes less likely than this are not worth their cost in this step."""
    node_prices: Sequence[float] = ()
    """What the first, second and each further node costs, in tokens. It never falls. Empty if nodes are free."""
    token_seconds: float = math.inf
    """The time that one more accepted token would save, by which a slow drafter can judge when to stop."""
    may_branch: bool = True
    """False if the model can verify only a chain; the likeliest is kept."""
    policy: Policy | None = None
    """The request's sampling rules. None where no model runs."""
    marks: set[int] = field(default_factory=set)
    """The numbers of pages after which other requests are likely to part from this one."""
    window_pages: list[int] = field(default_factory=list)
    """Those of the layers with a window, if they have their own."""
    fixed_text: FixedText | None = None
    """Of the tools that it may call without a grammar."""

    def sample_children(self, tree: DraftTree, parent: int, probs: Row, count: int = 1) -> list[int]:
        """Add `count` children, drawn from `probs` with the request's draft noise, and return their nodes.

        There are fewer only if fewer tokens are possible.
        """
        from sooner.sampling.noise import Stream

        assert self.policy is not None
        tree.proposals[parent], left = probs, probs.copy()
        above, nodes = 1.0 if parent == ROOT else tree.probs[parent], []
        for order in range(count):
            if (token := self.policy.pick(left, Stream.DRAFT, parent, order)) < 0:
                break
            nodes.append(tree.add(token, parent, above * float(probs[token])))
            left[token] = 0
        return nodes


@dataclass(slots=True)
class Outcome:
    """What one step did for one request."""

    context: DraftContext
    new_tokens: list[int]
    """The tokens just appended to `context.tokens`: the accepted guesses, then the model's own."""
    tree: DraftTree
    """The guesses that were verified, from all drafters."""
    first_row: int
    """The row of the step's logits that follows the root; node i's row is `first_row + 1 + i`."""


@dataclass(frozen=True, slots=True)
class DraftHost:
    """What a drafter may know of the engine that it serves."""

    vocab_size: int
    pages: PagePool | None = None
    """None where no model runs, as in a replay."""
    has_spare_core: bool = False
    """Whether a background thread can run without displacing the forward pass."""
    threads: int = 1
    shares_noise: bool = True
    """Whether guesses may be ranked with the target's noise. That would bias any verifier but `match`."""
    max_batch: int = 64
    max_nodes: int = 96
    """The most that any context will allow."""
    sampler: Sampler | None = None
    """The one that works where the logits are."""
    takes_device_proposals: bool = False
    features: FeatureStore | None = None
    state_slots: int = 0
    """How many states a recurrent drafter may keep."""


class Drafter(ABC):
    """Guesses tokens for a whole batch. Only `draft` is required.

    A drafter only advises: if it raises or returns nonsense, that is reported and the text is unaffected.
    """

    page_bytes: int = 0
    """Memory that the drafter keeps beside each KV page; it counts against the engine's budget."""
    state_bytes: int = 0
    guess_bytes: int = 0
    """The same for each of `DraftHost.state_slots`, and for each guess, if it is recurrent."""
    feature_layers: Sequence[int] = ()
    """The target's `hidden_states` that it reads from `DraftHost.features`."""
    observes_at_rest: bool = True
    """If False, `observe` can be left out: the planner has it called only in the steps in which `draft` was."""
    needs_prediction: bool = False
    """If True, it is asked only for requests that bring a prediction."""
    longest_text: int = sys.maxsize
    """From this many tokens on, it guesses nothing."""
    samples: bool = False
    """Whether it draws guesses with `DraftContext.sample_children`.

    Whether a node is in its tree must then not depend on that node's token. A verifier that takes samples gets the
    tree as it is, so it must keep within the context's limits, and no other drafter can join.
    """

    @property
    def name(self) -> str:
        """The label in statistics and messages."""
        return type(self).__name__

    @abstractmethod
    def draft(self, contexts: Sequence[DraftContext]) -> Sequence[DraftTree]:
        """One tree, possibly empty, for each context. A request may be left out of any number of steps."""

    def attach(self, host: DraftHost) -> None:  # noqa: B027
        """Called once, before any request."""

    def backlog(self, context: DraftContext) -> int:
        """How many of the request's tokens must be worked through, at a cost worth weighing, before drafting."""
        return 0

    def catch_up(self, contexts: Sequence[DraftContext]) -> None:  # noqa: B027
        """Work through these requests' backlogs. Called before `draft`, and timed apart from it."""

    def observe(self, outcomes: Sequence[Outcome], logits: torch.Tensor | None) -> None:  # noqa: B027
        """Called after each step for the requests that gained tokens, drafted for or not, their first token included.

        `logits` is (rows, vocabulary), valid during the call only, and None where no model runs.
        """

    def preempt(self, context: DraftContext) -> None:  # noqa: B027
        """The request lost its pages, and will go on later with others."""

    def release(self, context: DraftContext) -> None:  # noqa: B027
        """The request ended, for whatever reason. It may be one that this drafter never saw."""

    def close(self) -> None:  # noqa: B027
        """Called once, when the engine shuts down."""
