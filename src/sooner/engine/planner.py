"""Decides how many guesses a step verifies."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sooner.engine.step_cost import Load, StepCost
from sooner.tree import DraftTree

EXPLORE_EVERY = 16
MIN_PROB = 0.02
"""Below this a guess does not repay the bookkeeping, even if its row is free."""
_TRIAL_ROWS = np.array([0, 2, 4, 8, 16, 32, 64, 128], dtype=np.float64)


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

    def __init__(self) -> None:
        self.cost = StepCost()
        self._steps = 0
        self._speedup = 1.0

    def quote(self, step: Step) -> Prices:
        """What drafters should expect, before any tree exists: the cheapest that rows can be."""
        self._steps += 1
        if self._steps % EXPLORE_EVERY == 0:
            self.cost.explore()
        costs = self.cost.seconds(step.load, _TRIAL_ROWS, step.context)
        plain = costs if step.load == step.decoding else self.cost.seconds(step.decoding, _TRIAL_ROWS, step.context)
        token_seconds = float(plain[0]) / step.decoding.rows / self._speedup
        row_seconds = float(((costs[1:] - costs[0]) / _TRIAL_ROWS[1:]).min())
        return Prices(max(row_seconds / token_seconds / self._speedup, MIN_PROB), token_seconds)

    def plan(self, step: Step, trees: Sequence[DraftTree], drafting_seconds: float) -> Plan:
        """Each tree must be ordered likeliest first, so that any number of leading nodes is a tree."""
        ranked = sorted([(-prob, index) for index, tree in enumerate(trees) for prob in tree.probs])
        extra_rows = np.arange(len(ranked) + 1, dtype=np.float64)
        tokens = np.array([step.decoding.rows, *[-prob for prob, _ in ranked]], dtype=np.float64).cumsum()

        # A token is worth what decoding alone would spend on it: a prompt chunk in the step makes rows no cheaper.
        costs = self.cost.seconds(step.decoding, extra_rows, step.context)
        token_seconds = float(((costs + drafting_seconds) / tokens).min())
        plain_seconds = float(costs[0]) / step.decoding.rows
        token_seconds = min(token_seconds, plain_seconds)
        self._speedup += 0.2 * (min(plain_seconds / token_seconds, 3.0) - self._speedup)
        if step.load != step.decoding:
            costs = self.cost.seconds(step.load, extra_rows, step.context)
        kept = int((tokens * token_seconds - costs).argmax())

        sizes = [0] * len(trees)
        for _, index in ranked[:kept]:
            sizes[index] += 1
        row_price = float(costs[kept] - costs[0]) / token_seconds / kept if kept else 1.0
        return Plan(sizes, Prices(row_price, token_seconds))
