"""Bias and penalties, which depend on the text before a token."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sooner.sampling.params import SamplingParams


class Penalties:
    """Works from whole counts, so the result does not depend on which tokens are committed and which are guesses."""

    def __init__(self, params: SamplingParams, tokens: Sequence[int]) -> None:
        """`tokens` holds the prompt, and grows by the output."""
        self._params = params
        self._tokens = tokens
        self._length = len(tokens)
        self._counts: Counter[int] = Counter()
        self._in_prompt = np.unique(np.array(tokens if params.repetition_penalty != 1 else [], np.intp))
        bias = params.logit_bias or {}
        self._biased, self._bias = np.array(list(bias), np.intp), np.array(list(bias.values()), np.float32)

    @staticmethod
    def are_set(params: SamplingParams) -> bool:
        additive = params.logit_bias or params.presence_penalty or params.frequency_penalty
        return bool(additive) or params.repetition_penalty != 1

    def apply(self, logits: NDArray[np.float32], path: Sequence[int]) -> None:
        params = self._params
        self._counts.update(self._tokens[self._length :])
        self._length = len(self._tokens)
        counts = self._counts.copy()
        counts.update(path)
        written = np.fromiter(counts, np.intp, len(counts))

        logits[self._biased] += self._bias
        if params.repetition_penalty != 1:
            seen = np.concatenate([self._in_prompt, written])
            values = logits[seen]
            logits[seen] = np.where(values < 0, values * params.repetition_penalty, values / params.repetition_penalty)
        if params.frequency_penalty or params.presence_penalty:
            times = np.fromiter(counts.values(), np.float32, len(counts))
            logits[written] -= times * params.frequency_penalty + params.presence_penalty
