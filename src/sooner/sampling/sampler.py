"""Drawing tokens from rows of logits, on the native kernels."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from sooner.backends.variants import choose_variant
from sooner.sampling.noise import Stream, noise_key
from sooner.sampling.params import SamplingParams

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

    @classmethod
    def for_target(cls, row: int, params: SamplingParams, seed: int, position: int) -> Self:
        """How the model's own token at `position` is drawn."""
        if params.temperature == 0:
            return cls(row)
        key = noise_key(seed, Stream.TARGET, position)
        return cls(row, params.temperature, min(params.top_k, 2**31), params.top_p, 0.0, key)


class Sampler:
    def __init__(self, threads: int = 1) -> None:
        self._variant = choose_variant()
        self._threads = threads

    def draw(self, logits: torch.Tensor, draws: Sequence[Draw]) -> list[int]:
        return self._variant.draw(_on_host(logits), draws, self._threads)

    def rank(
        self, logits: torch.Tensor, draws: Sequence[Draw], count: int, sharpness: float
    ) -> list[tuple[list[int], list[float]]]:
        """For each draw, the tokens that come nearest to winning it, and softmax(sharpness * noisy logit) of each.

        Both lists are empty where nothing can be drawn.
        """
        return self._variant.rank(_on_host(logits), draws, min(count, logits.shape[1]), sharpness, self._threads)


def _on_host(logits: torch.Tensor) -> NDArray[np.float32]:
    return (logits if logits.is_cpu else logits.cpu()).numpy()
