"""Logits processors: a filter, a temperature and a way to sample, usable alone or as a request's option."""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from sooner.checks import check_integer, check_number
from sooner.sampling.sampler import Draw, Sampler

_TRIAL_TOKENS = 4096
"""Enough for a `sample` that takes a top k of its own."""


class LogitsProcessor(ABC):
    """Filters before the temperature, where `SamplingParams` applies the temperature first.

    Tensors may have any leading dimensions, and are never altered.
    """

    _reads_text = False
    """Whether `_process_after` may keep state, and so must see only the text that is really written."""

    def __init__(self, temperature: float) -> None:
        self.temperature = check_number("a processor's temperature", temperature, 0, above=True)

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        """Probabilities."""
        # A subclass may edit its input.
        return torch.softmax(self._process(logits.clone()) / self.temperature, dim=-1)

    @abstractmethod
    def _process(self, logits: torch.Tensor) -> torch.Tensor:
        """The logits, with -inf for the tokens that are ruled out."""

    @abstractmethod
    def sample(self, probs: torch.Tensor) -> torch.Tensor:
        """Token ids, shaped (..., 1). The engine draws with its own noise instead."""

    @property
    def is_greedy(self) -> bool:
        """Whether `sample` takes the likeliest token. A subclass's own `sample` is tried out to see."""
        if type(self).sample in (GreedyProcessor.sample, MultinomialProcessor.sample):
            return type(self).sample is GreedyProcessor.sample
        probs = torch.zeros(1, _TRIAL_TOKENS)
        probs[0, :2] = torch.tensor([0.49, 0.51])
        with _restoring_generators():
            return all(self.sample(probs.clone()).item() == 1 for _ in range(40))

    def _process_after(self, logits: torch.Tensor, tokens: Sequence[int], path: Sequence[int]) -> torch.Tensor:
        """What the engine calls, with the text so far and the guesses that follow it."""
        return self._process(logits)


class GreedyProcessor(LogitsProcessor):
    def __init__(self, temperature: float = 1) -> None:
        super().__init__(temperature)

    def _process(self, logits: torch.Tensor) -> torch.Tensor:
        return logits

    def sample(self, probs: torch.Tensor) -> torch.Tensor:
        return probs.argmax(dim=-1, keepdim=True)


class MultinomialProcessor(LogitsProcessor):
    def _process(self, logits: torch.Tensor) -> torch.Tensor:
        return logits

    def sample(self, probs: torch.Tensor) -> torch.Tensor:
        return torch.multinomial(probs.reshape(-1, probs.shape[-1]), 1).reshape(*probs.shape[:-1], 1)


class TopKProcessor(MultinomialProcessor):
    def __init__(self, temperature: float, top_k: int) -> None:
        super().__init__(temperature)
        self.top_k = check_integer("top_k", top_k, 1)

    def _process(self, logits: torch.Tensor) -> torch.Tensor:
        return _keep_likeliest(logits, self.top_k, 1.0)


class NucleusProcessor(MultinomialProcessor):
    def __init__(self, temperature: float, top_p: float) -> None:
        super().__init__(temperature)
        self.top_p = check_number("top_p", top_p, 0, 1)

    def _process(self, logits: torch.Tensor) -> torch.Tensor:
        return _keep_likeliest(logits, 0, self.top_p)


class TopKNucleusProcessor(MultinomialProcessor):
    def __init__(self, temperature: float, top_k: int, top_p: float) -> None:
        super().__init__(temperature)
        self.top_k = check_integer("top_k", top_k, 1)
        self.top_p = check_number("top_p", top_p, 0, 1)

    def _process(self, logits: torch.Tensor) -> torch.Tensor:
        return _keep_likeliest(logits, self.top_k, self.top_p)


def _keep_likeliest(logits: torch.Tensor, top_k: int, top_p: float) -> torch.Tensor:
    """The engine's own filter, at temperature 1."""
    if not logits.numel():
        return logits
    rows = logits.detach().reshape(-1, logits.shape[-1]).float().contiguous()
    kept = Sampler().filter(rows, [Draw(row, 1.0, min(top_k, rows.shape[1]), top_p) for row in range(len(rows))])
    return logits.masked_fill(torch.from_numpy(kept).isneginf().view(logits.shape).to(logits.device), -torch.inf)


@contextmanager
def _restoring_generators() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
