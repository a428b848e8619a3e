"""Decides how many guesses a step verifies."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sooner.speculation.step_cost import Load, StepCost, Vector
from sooner.tree import DraftTree

EXPLORATION_SHARE = 0.007
"""The share of time given up to trying other sizes than the best known, the plain step among them."""
EXPLORATION_GRANT = 1.0
"""Steps' worth of time for that, from the start."""
EXPLORATION_PAUSE = 3
MIN_PROB = 0.02
"""Below this a guess does not repay the bookkeeping, even if its row is free."""
EXPERT_CAUTION = 0.2
"""With experts, rows are charged this much more. Most guesses then lie near the price, and those that pass it are
mostly the overestimated ones."""
_TRIAL_ROWS = np.array([0, 2, 4, 8, 16, 32, 64, 128], dtype=np.float64)
_PRICED_NODES = np.arange(32, dtype=np.float64)
_STAIR = 3


class Step(NamedTuple):
    """A step before any guess is added."""

    load: Load
    decoding: Load
    """The same without prompt chunks: a row for each decoding request."""

    @property
    def context(self) -> float:
        return self.decoding.cached / max(self.decoding.rows, 1)


class Prices(NamedTuple):
    row: float
    """What one more row costs, in tokens. A guess pays if it is likelier than this."""
    token_seconds: float
    """The time that one more accepted token saves."""


class Plan(NamedTuple):
    sizes: list[int]
    """How many nodes of each tree to verify."""
    prices: Prices


FREE = Prices(0.0, math.inf)


class Planner:
    """Keeps the nodes, across the batch, that maximise expected tokens per second."""

    def __init__(self, cost: StepCost, caution: float = 0.0) -> None:
        self.cost, self._caution = cost, caution
        self._speedup = 1.0
        self._trial_factors = _trial_factors()
        self._trial_factor = next(self._trial_factors)
        self._trial_budget = EXPLORATION_GRANT
        self._steps_since_trial = 0

    def quote(self, step: Step) -> Prices:
        """What drafters should expect, before any tree exists: the cheapest that rows can be."""
        costs = self.cost.seconds(step.load, _TRIAL_ROWS, step.context)
        plain = costs if step.load == step.decoding else self.cost.seconds(step.decoding, _TRIAL_ROWS, step.context)
        token_seconds = float(plain[0]) / step.decoding.rows / self._speedup
        row_seconds = float(((costs[1:] - costs[0]) / _TRIAL_ROWS[1:]).min())
        return Prices(max(row_seconds / token_seconds / self._speedup, MIN_PROB), token_seconds)

    def node_prices(self, step: Step, token_seconds: float) -> list[float]:
        """What each further node costs, in tokens, if every request gets one. Stairs in the cost are evened out."""
        batch = step.decoding.rows
        costs = self.cost.seconds(step.load, _PRICED_NODES * batch, step.context)
        slopes = (costs[_STAIR:] - costs[:-_STAIR]) / (_STAIR * batch * token_seconds)
        prices: list[float] = np.minimum.accumulate(slopes[::-1])[::-1].tolist()
        return [prices[0], *prices]

    def plan(self, step: Step, trees: Sequence[DraftTree], drafting_seconds: float) -> Plan:
        """Each tree must be ordered likeliest first, so that any number of leading nodes is a tree."""
        ranked = sorted([(-prob, index) for index, tree in enumerate(trees) for prob in tree.probs])
        extra_rows = np.arange(len(ranked) + 1, dtype=np.float64)
        tokens = np.array([step.decoding.rows, *[-prob for prob, _ in ranked]], dtype=np.float64).cumsum()

        # A token is worth what decoding alone would spend on it: a prompt chunk in the step makes rows no cheaper.
        costs = self._charges(step.decoding, extra_rows, step.context)
        token_seconds = float(((costs + drafting_seconds) / tokens).min())
        plain_seconds = float(costs[0]) / step.decoding.rows
        token_seconds = min(token_seconds, plain_seconds)
        self._speedup += 0.2 * (min(plain_seconds / token_seconds, 3.0) - self._speedup)
        if step.load != step.decoding:
            costs = self._charges(step.load, extra_rows, step.context)
        kept = self._choose(tokens * token_seconds - costs, costs)

        sizes = [0] * len(trees)
        for _, index in ranked[:kept]:
            sizes[index] += 1
        row_price = float(costs[kept] - costs[0]) / token_seconds / kept if kept else 1.0
        return Plan(sizes, Prices(row_price, token_seconds))

    def _charges(self, load: Load, extra_rows: Vector, context: float) -> Vector:
        costs = self.cost.seconds(load, extra_rows, context)
        return costs + self._caution * (costs - costs[0]) if self._caution else costs

    def _choose(self, profits: Vector, costs: Vector) -> int:
        """The most profitable number of nodes, or now and then another: a size never tried is never learned."""
        best = int(profits.argmax())
        self._trial_budget = min(self._trial_budget + EXPLORATION_SHARE, EXPLORATION_GRANT)
        self._steps_since_trial += 1
        trial = min(round((best + 1) * self._trial_factor), len(profits) - 1)
        regret = min(float((profits[best] - profits[trial]) / costs[best]), EXPLORATION_GRANT)
        if self._steps_since_trial <= EXPLORATION_PAUSE or regret > self._trial_budget:
            return best
        self._trial_budget -= regret
        self._trial_factor, self._steps_since_trial = next(self._trial_factors), 0
        return trial


def _trial_factors() -> Iterator[float]:
    """By turns: no guesses, more than the best number, fewer."""
    generator = random.Random(0)
    while True:
        yield from (0.0, generator.uniform(1.0, 2.2), generator.uniform(0.3, 0.9))
