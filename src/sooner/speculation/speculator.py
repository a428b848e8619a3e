"""The draft, plan and observe stages of a step."""

import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from sooner.drafters.base import DraftContext, Drafter, Outcome
from sooner.models.base import ExpertShare
from sooner.speculation.ensemble import Ensemble
from sooner.speculation.planner import EXPERT_CAUTION, FREE, Planner, Prices, Step
from sooner.speculation.step_cost import Load, StepCost
from sooner.tree import DraftTree

DEFAULT_MAX_NODES = 96
FIRST_STEP_NODES = 3
"""A prompt's pass says little about small steps, so the planner must see one before it may choose a large one."""
PROB_MARGIN = 0.75
"""Drafters are asked for guesses somewhat below the price, since calibration may raise them."""
EAGER_STEPS, REFIT_STEPS = 32, 8
"""After the first steps, costs are refitted and priced in batches. Each pass leaves the caches cold, and that work then
takes ten times as long as it does when repeated at once."""


class Opening(NamedTuple):
    """A request that can use guesses in this step."""

    context: DraftContext
    slots: int
    depth: int


class Speculator:
    def __init__(
        self,
        drafters: Sequence[Drafter],
        vocab_size: int,
        *,
        draft_tokens: int | None = None,
        max_draft_tokens: int | None = None,
        verbatim: bool = False,
        branches_below: int = sys.maxsize,
        row_buckets: Sequence[int] = (),
        expert_share: ExpertShare | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """With `draft_tokens`, every drafter always runs, that many nodes are verified, and timing decides nothing.

        With `verbatim` as well, the one drafter's trees are verified as they are.
        """
        limits = [limit for limit in (draft_tokens, max_draft_tokens) if limit is not None]
        self.max_nodes = min(limits, default=DEFAULT_MAX_NODES) if drafters else 0
        # To find the best few nodes, a draft model has to try more.
        self.slots = max(self.max_nodes, min(4 * self.max_nodes, DEFAULT_MAX_NODES))
        self.cost = StepCost(row_buckets, expert_share)
        self.planner = (
            Planner(self.cost, EXPERT_CAUTION * bool(expert_share)) if draft_tokens is None and self.max_nodes else None
        )
        self.ensemble = Ensemble(drafters, vocab_size, clock, always_draft=self.planner is None)
        self._is_verbatim = verbatim
        self._branches_below = branches_below
        self.prices = FREE
        """Those of the latest step."""
        self._clock = clock
        self._most_nodes = min(self.max_nodes, FIRST_STEP_NODES) if self.planner else self.max_nodes
        self._load = Load(0, 0, 0)
        self._forward_started = 0.0
        self._timings: list[tuple[Load, float]] = []
        self._timed_steps = 0
        self._quotes: dict[tuple[int, int], tuple[Prices, list[float]]] = {}

    def propose(self, step: Step, openings: Sequence[Opening], coming_batch: int) -> dict[DraftContext, DraftTree]:
        """The guesses to verify. `coming_batch` requests will decode together once the prompts are read."""
        if not self.max_nodes:
            self._load, self._forward_started = step.load, self._clock()
            return {}
        started = self._clock()
        prices, node_prices = self._quote(step)
        for context, slots, depth in openings:
            context.free_slots, context.max_nodes = slots, min(slots, self._most_nodes)
            context.max_depth = min(depth, context.max_nodes)
            context.may_branch = len(context.tokens) + context.max_depth < self._branches_below
            context.min_prob, context.token_seconds = prices.row * PROB_MARGIN, prices.token_seconds
            context.node_prices = node_prices

        contexts, joining = [opening.context for opening in openings], coming_batch - step.decoding.rows
        trees = self.ensemble.draft_verbatim(contexts) if self._is_verbatim else self.ensemble.draft(contexts, joining)
        if self.planner and any(trees):
            sizes, prices = self.planner.plan(step, trees, self._clock() - started - self.ensemble.catch_up_seconds)
            trees = [tree.head(size) for tree, size in zip(trees, sizes, strict=True)]
        by_context = dict(zip(contexts, trees, strict=True))
        self.ensemble.credit(by_context, *prices)
        self.prices = prices
        if contexts:
            self._most_nodes = self.max_nodes
        self._load = step.load.plus(sum(map(len, trees)), step.context)
        self._forward_started = self._clock()
        return by_context

    def observe(self, outcomes: Sequence[Outcome], logits: torch.Tensor) -> None:
        seconds = self._clock() - self._forward_started
        if self.max_nodes:
            self.ensemble.observe(
                [outcome for outcome in outcomes if outcome.context.params.speculate], logits, seconds
            )
        if self.planner or self._load.rows > 1:  # A lone plain request pays nothing for it.
            self._record(seconds)

    def preempt(self, context: DraftContext) -> None:
        self.ensemble.tell(lambda drafter: drafter.preempt(context))

    def release(self, context: DraftContext) -> None:
        self.ensemble.release(context)

    def close(self) -> None:
        self.ensemble.tell(lambda drafter: drafter.close())

    def _quote(self, step: Step) -> tuple[Prices, list[float]]:
        if not (self.planner and step.decoding.rows):
            return FREE, []
        if (rows := (step.load.rows, step.decoding.rows)) not in self._quotes:
            prices = self.planner.quote(step)
            self._quotes[rows] = prices, self.planner.node_prices(step, prices.token_seconds)
        return self._quotes[rows]

    def _record(self, seconds: float) -> None:
        self._timings.append((self._load, seconds))
        self._timed_steps += 1
        if self._timed_steps <= EAGER_STEPS or len(self._timings) == REFIT_STEPS or self._load.unscored:
            for timing in self._timings:
                self.cost.record(*timing)
            self._timings, self._quotes = [], {}
