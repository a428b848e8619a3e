"""Learns how often guesses of a given source and confidence turn out right."""

import math
from collections.abc import Hashable

_MAX_ODDS = 1000.0
_DRIFT = 0.0003
"""The variance that a correction regains with each observation, so that it follows a change in the text."""


class _Correction:
    """A factor on the odds, and the variance of its logarithm."""

    __slots__ = ("factor", "max_variance", "variance")

    def __init__(self, variance: float) -> None:
        self.factor = 1.0
        self.variance = self.max_variance = variance


Cell = tuple[_Correction, ...]


class Calibration:
    """An online logistic model of the chance that a guess is right, given that its parent is.

    A drafter's own odds are corrected three times: for the drafter, for who else agreed or disagreed, and for the
    range that the odds lie in. The broad corrections learn within a few steps; the narrow ones refine them.
    """

    def __init__(self, sources: int) -> None:
        self._sources = [_Correction(0.7) for _ in range(sources)]
        self._companies: dict[Hashable, _Correction] = {}
        self._cells: dict[Hashable, Cell] = {}

    def trust(self, source: int) -> float:
        return self._sources[source].factor

    def estimate(self, source: int, agreeing: int, dissenting: int, odds: float) -> tuple[float, Cell]:
        """The corrected chance, and the cell to tell the outcome to. The two masks have a bit for each drafter."""
        key = (source, agreeing, dissenting, math.frexp(odds)[1])
        cell = self._cells.get(key)
        if cell is None:
            company = self._companies.setdefault(key[:3], _Correction(0.7))
            cell = self._cells[key] = (self._sources[source], company, _Correction(0.3))
        return _corrected(cell, odds), cell

    @staticmethod
    def learn(cell: Cell, odds: float, was_right: bool) -> None:
        """One step of a Kalman filter with a diagonal covariance."""
        estimate = _corrected(cell, odds)
        information = estimate * (1 - estimate)
        damping = 1 + information * (cell[0].variance + cell[1].variance + cell[2].variance)
        for correction in cell:
            gain = correction.variance / damping
            correction.factor *= math.exp(gain * (was_right - estimate))
            correction.variance = min(correction.variance * (1 - gain * information) + _DRIFT, correction.max_variance)


def _corrected(cell: Cell, odds: float) -> float:
    odds *= cell[0].factor * cell[1].factor * cell[2].factor
    return odds / (1 + odds)


def odds_of(prob: float, parent_prob: float) -> float:
    """The odds of a node given its parent, bounded so that a drafter that is sure and wrong can be corrected."""
    if prob * (_MAX_ODDS + 1) >= parent_prob * _MAX_ODDS:
        return _MAX_ODDS
    return max(prob / (parent_prob - prob), 1 / _MAX_ODDS)
