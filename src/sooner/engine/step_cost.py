"""Learns what a step costs while the engine runs."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]

# Cost is linear between these row counts, so it can follow a stair at any tile edge that matters.
KNOTS = np.array(
    [*range(1, 16), *range(16, 32, 2), *range(32, 64, 4), *range(64, 128, 16), 128, 160, 192, 256, 384, 512, 2**17],
    dtype=np.float64,
)
_WIDTHS = np.diff(KNOTS)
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
    """Rows that need no logits."""

    def plus(self, rows: int, context: float) -> "Load":
        return Load(self.rows + rows, self.cached, self.attended + int(rows * context), self.unscored)


def _prior() -> tuple[Vector, Vector]:
    """Before any step: rows are cheap while memory is the limit and dearer later, and neighbours cost alike."""
    slopes = np.interp(KNOTS[:-1], [4, 24], [0.015, 0.06])
    distance = np.subtract.outer(np.log(KNOTS[:-1]), np.log(KNOTS[:-1]))
    covariance = np.zeros((_LEVEL + 1, _LEVEL + 1))
    covariance[:_CACHED, :_CACHED] = np.outer(slopes, slopes) * (0.4 + 0.4 * np.exp(-(distance**2)))
    covariance += np.diag([*(0.02**2 / _WIDTHS), 0.3**2, 0.06**2, 0.005**2, 0.0])
    return np.array([*slopes, 0.5, 0.08, -0.005, 0.0]), covariance


class StepCost:
    """seconds = exp(level) * (1 + rows curve + context terms), fitted by an extended Kalman filter.

    A shared machine changes speed from minute to minute. The level follows that quickly, so that a slow minute is
    not blamed on the row count that happened to be in use; the shape, which decides the plan, moves slowly.
    """

    def __init__(self) -> None:
        self._prior_mean, self._prior_covariance = _prior()
        self._mean, self._covariance = self._prior_mean.copy(), self._prior_covariance.copy()
        self._covariance[_LEVEL, _LEVEL] = 100.0
        self._noise = 0.1**2  # the variance of log(seconds) between like steps
        self._steps = 0
        self._random = np.random.default_rng(0)
        self._use(self._mean)

    def seconds(self, load: Load, extra_rows: Vector, context: float) -> Vector:
        """The cost of `load` with each number of extra rows, which attend to `context` tokens each."""
        base = (
            1 + self._per_cached * load.cached + self._per_attended * load.attended + self._per_unscored * load.unscored
        )
        rows_cost = np.interp(extra_rows + load.rows, KNOTS, self._curve) + extra_rows * (self._per_attended * context)
        costs: Vector = np.maximum(rows_cost + base, 0.1) * self._scale
        return costs

    def explore(self) -> None:
        """Until the next record, answer as one plausible machine would, so that doubtful sizes get tried."""
        values, vectors = np.linalg.eigh(self._covariance)
        self._use(self._mean + vectors @ (np.sqrt(values.clip(min=0)) * self._random.standard_normal(len(values))))

    def record(self, load: Load, seconds: float) -> None:
        gradient = np.zeros(_LEVEL + 1)
        gradient[:_CACHED] = np.minimum(np.maximum(load.rows - KNOTS[:-1], 0), _WIDTHS)
        gradient[_CACHED:_LEVEL] = load.cached / _CONTEXT_UNIT, load.attended / _CONTEXT_UNIT, load.unscored
        relative = max(1 + float(gradient @ self._mean), 0.1)
        gradient /= relative
        gradient[_LEVEL] = 1
        surprise = math.log(max(seconds, 1e-9) / relative) - float(self._mean[_LEVEL])

        self._covariance[_LEVEL, _LEVEL] += 0.1 * self._noise
        spread = self._covariance @ gradient
        variance = float(gradient @ spread) + self._noise
        # A step that lost its core says little: the further out, the less it counts.
        excess = max(abs(surprise) / (_OUTLIER_SIGMAS * math.sqrt(variance)), 1.0)
        self._noise = max(self._noise * (0.97 + 0.03 * (surprise / excess) ** 2 / variance), 0.01**2)
        spread /= math.sqrt(variance * excess)
        self._mean += spread * (surprise / math.sqrt(variance * excess))
        self._covariance -= spread[:, None] * spread

        self._steps += 1
        if self._steps % 50 == 0:  # Doubt returns slowly, so that a lasting change of shape is noticed.
            self._covariance += (self._prior_covariance - self._covariance) * (50 / _MEMORY_STEPS)
        self._use(self._mean)

    def _use(self, state: Vector) -> None:
        self._curve = np.zeros(len(KNOTS))
        np.cumsum(state[:_CACHED] * _WIDTHS, out=self._curve[1:])
        np.maximum.accumulate(self._curve, out=self._curve)
        cached, attended, self._per_unscored, level = state[_CACHED:].tolist()
        self._per_cached, self._per_attended = max(cached, 0) / _CONTEXT_UNIT, max(attended, 0) / _CONTEXT_UNIT
        self._scale = math.exp(level)
