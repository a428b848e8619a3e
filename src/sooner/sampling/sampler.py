"""Drawing tokens from rows of logits, on the native kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from sooner.backends.host_views import host_view
from sooner.backends.variants import choose_variant

Row = NDArray[np.float32]
Logits = torch.Tensor | Row
Ranking = tuple[list[int], list[float]]
"""Tokens and their probabilities, likeliest first."""

UNDRAWABLE = -1
"""Stands for the token of a row that holds NaN or +inf, or nothing but -inf."""


class Draw(NamedTuple):
    """One token to draw, as argmax(logit / temperature + noise) over those that pass the filters."""

    row: int
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    key: int = 0


class Sampler:
    is_on_device = False
    """Whether it is a `DeviceSampler`, which cannot be imported without Triton."""

    def __init__(self, threads: int = 1) -> None:
        self._variant = choose_variant()
        self._threads = threads

    def draw(self, logits: Logits, draws: Sequence[Draw]) -> list[int]:
        return self._variant.draw(on_host(logits), draws, self._threads)

    def rank(self, logits: Logits, draws: Sequence[Draw], count: int, sharpness: float) -> list[Ranking]:
        """For each draw, the tokens that come nearest to winning it, and softmax(sharpness * noisy logit) of each.

        Both lists are empty where nothing can be drawn.
        """
        rows = on_host(logits)
        return self._variant.rank(rows, draws, min(count, rows.shape[1]), sharpness, self._threads)

    def filter(self, logits: Logits, draws: Sequence[Draw]) -> Row:
        """Each draw's row, with -inf for the tokens that its filters drop. An undrawable row stays as it is."""
        kept = np.empty((len(draws), logits.shape[1]), np.float32)
        self._variant.filter(on_host(logits), draws, kept, self._threads)
        return kept


def on_host(logits: Logits) -> Row:
    if isinstance(logits, np.ndarray):
        return logits
    view = host_view(logits)
    return logits.cpu().numpy() if view is None else view
