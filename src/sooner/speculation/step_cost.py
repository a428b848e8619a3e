"""Learns what a step costs while the engine runs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sooner.models.base import ExpertShare

Vector = NDArray[np.float64]

# The curve bends at these row counts, so it can follow a stair at any tile edge that matters.
KNOTS = np.array(
    [*range(1, 16), *range(16, 32, 2), *range(32, 64, 4), *range(64, 128, 16), 128, 160, 192, 256, 384, 512, 2**17],
    dtype=np.float64,
)
_LOG_KNOTS = np.log(KNOTS)
_WIDTHS = np.diff(_LOG_KNOTS)
_CONTEXT_UNIT = 10_000
_CACHED, _ATTENDED, _UNSCORED, _LEVEL = range(len(_WIDTHS), len(_WIDTHS) + 4)
_MEMORY_STEPS = 5000
_OUTLIER_SIGMAS = 2.5


class Load(NamedTuple):
    """The work in one forward pass."""

    rows: int
    cached: int
    """Tokens whose KV is read: the sum of the requests' lengths."""
    attended: int
    """Pairs of a row and a token before it."""
    unscored: int = 0
    """Rows that need no logits, which must not make those that do look cheap."""

    def plus(self, rows: int, context: float) -> "Load":
        return Load(self.rows + rows, self.cached, self.attended + int(rows * context), self.unscored)


def _prior(experts: ExpertShare | None) -> tuple[Vector, Vector]:
    """Before any step: rows are nearly free while memory is the limit, and then cost rises in proportion to them."""
    knots = _LOG_KNOTS[:-1]
    exponents = np.interp(knots, np.log([1, 4, 16, 64]), [0.05, 0.15, 0.6, 0.9])
    if experts:
        exponents = _with_experts(exponents, experts)
    nearness = np.exp(-0.5 * np.subtract.outer(knots, knots) ** 2)
    covariance = np.diag([*(0.08 / _WIDTHS) ** 2, 0.3, 0.5, 0.08**2, 0.0])
    covariance[:_CACHED, :_CACHED] += 0.25**2 + 0.2**2 * nearness
    return np.array([*exponents, math.log(0.5), math.log(0.08), -0.1, 0.0]), covariance


def _with_experts(exponents: Vector, experts: ExpertShare) -> Vector:
    """Each expert that some row chooses is read, and then costs what a dense matrix would for its own rows."""
    dense = np.concatenate([[0], np.cumsum(exponents * _WIDTHS)])
    touched = experts.experts * (1 - (1 - experts.chosen / experts.experts) ** KNOTS)
    each = np.exp(np.interp(np.log(KNOTS * experts.chosen / touched), _LOG_KNOTS, dense))
    curve = (1 - experts.share) * np.exp(dense) + experts.share * touched / experts.chosen * each
    slopes: Vector = np.diff(np.log(curve)) / _WIDTHS
    return slopes


class StepCost:
    """seconds = level * (curve(rows) + context terms), fitted in logarithms by an extended Kalman filter.

    A shared machine changes speed from minute to minute. The level follows that quickly, so that a slow minute is
    not blamed on the row count that happened to be in use; the shape, which decides the plan, moves slowly.
    """

    def __init__(self, row_buckets: Sequence[int] = (), experts: ExpertShare | None = None) -> None:
        """Rows are paid for up to the next of `row_buckets`, so the planner knows that filling one is cheap."""
        self._buckets = np.array([*row_buckets, 0], dtype=np.float64)
        self._mean, self._prior_covariance = _prior(experts)
        self._covariance = self._prior_covariance.copy()
        self._covariance[_LEVEL, _LEVEL] = 1e4
        self._noise = 0.08**2  # the variance of log(seconds) between like steps
        self._steps = 0
        self._tabulate()

    def seconds(self, load: Load, extra_rows: Vector, context: float) -> Vector:
        """The cost of `load` with each number of extra rows, which attend to `context` tokens each."""
        rows_cost = np.interp(self._padded(extra_rows + load.rows), KNOTS, self._curve)
        reading = self._per_cached * load.cached + self._per_attended * load.attended
        costs: Vector = (rows_cost + extra_rows * (self._per_attended * context) + reading) * self._level
        return costs

    def seconds_by_rows(self, cached: NDArray[np.int64], attended: NDArray[np.int64]) -> Vector:
        """The cost of a pass of one row, of two and so on, given the other figures of each one's `Load`."""
        rows_cost = np.interp(self._padded(np.arange(1, len(cached) + 1)), KNOTS, self._curve)
        costs: Vector = (rows_cost + self._per_cached * cached + self._per_attended * attended) * self._level
        return costs

    def record(self, load: Load, seconds: float) -> None:
        gradient = np.zeros(_LEVEL + 1)
        gradient[:_CACHED] = np.minimum(np.maximum(np.log(self._padded(load.rows)) - _LOG_KNOTS[:-1], 0), _WIDTHS)
        gradient[_UNSCORED] = load.unscored / load.rows
        rows_cost = math.exp(gradient @ self._mean)
        gradient *= rows_cost
        gradient[_CACHED] = cached = self._per_cached * load.cached
        gradient[_ATTENDED] = attended = self._per_attended * load.attended
        gradient[_LEVEL] = relative = rows_cost + cached + attended
        gradient /= relative
        surprise = math.log(max(seconds, 1e-9) / (relative * self._level))

        self._covariance[_LEVEL, _LEVEL] += 0.1 * self._noise
        spread = self._covariance @ gradient
        variance = float(gradient @ spread) + self._noise
        # A slow step may only have lost its core: the further out, the less it counts. No accident makes one fast.
        excess = max(surprise / (_OUTLIER_SIGMAS * math.sqrt(variance)), 1.0)
        self._noise = max(self._noise * (0.97 + 0.03 * min(surprise**2 / variance, _OUTLIER_SIGMAS**2)), 0.01**2)
        spread /= math.sqrt(variance * excess)
        self._mean += spread * (surprise / math.sqrt(variance * excess))
        self._covariance -= spread[:, None] * spread

        self._steps += 1
        if self._steps % 50 == 0:  # Doubt returns slowly, so that a lasting change of shape is noticed.
            self._covariance += (self._prior_covariance - self._covariance) * (50 / _MEMORY_STEPS)
        self._tabulate()

    def _padded(self, rows: Any) -> Any:
        if len(self._buckets) == 1:
            return rows
        return np.maximum(rows, self._buckets[np.searchsorted(self._buckets[:-1], rows)])

    def _tabulate(self) -> None:
        curve = np.zeros(len(KNOTS))
        np.cumsum(self._mean[:_CACHED] * _WIDTHS, out=curve[1:])
        self._curve = np.exp(np.maximum.accumulate(curve))
        cached, attended, _, self._level = np.exp(self._mean[_CACHED:]).tolist()
        self._per_cached, self._per_attended = cached / _CONTEXT_UNIT, attended / _CONTEXT_UNIT
