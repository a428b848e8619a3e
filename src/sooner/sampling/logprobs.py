"""Log-probabilities under the model itself, before any option changes its logits."""

import math
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, overload

import numpy as np
import torch

from sooner.arithmetic import log
from sooner.backends.memory import upload
from sooner.replies import Logprob, Logprobs
from sooner.sampling.sampler import Draw, Logits, Sampler, on_host

_NO_TOKEN = -1


class Scores(NamedTuple):
    """At one position: the token that stands there, and then the likeliest ones."""

    tokens: list[int]
    logits: list[float]
    offset: float
    """From a logit to its log-probability."""
    rank: int
    """Of the first token."""


class ScoreTable(Sequence[Logprobs]):
    """Reads like a list of dicts, but takes 8 bytes an entry. One thread may add while others read."""

    def __init__(self, count: int, bytes_of: Callable[[int], bytes]) -> None:
        self.width = count + 1
        """Entries at each position."""
        self._bytes_of = bytes_of
        self._tokens, self._logits = array("i"), array("f")
        self._offsets, self._ranks = array("d"), array("i")

    @classmethod
    def for_prompt(cls, count: int, bytes_of: Callable[[int], bytes]) -> "ScoreTable":
        """Its first position reads as None, since nothing predicts that token."""
        table = cls(count, bytes_of)
        table.add(Scores([], [], math.nan, 0))
        return table

    def add(self, scores: Scores) -> None:
        missing = self.width - len(scores.tokens)
        self._tokens.extend(scores.tokens + [_NO_TOKEN] * missing)
        self._logits.extend(scores.logits + [0.0] * missing)
        self._offsets.append(scores.offset)
        self._ranks.append(scores.rank)  # Last, since this shows the position to readers.

    def entries(self, position: int) -> list[tuple[int, float, int]]:
        """Token, log-probability and rank: first of the token that stands there, then of the other likeliest ones."""
        row = slice(position * self.width, (position + 1) * self.width)
        tokens, offset = self._tokens[row], self._offsets[position]
        return [
            (token, logit + offset, rank or self._ranks[position])
            for rank, (token, logit) in enumerate(zip(tokens, self._logits[row], strict=True))
            if token != _NO_TOKEN and (token != tokens[0] or not rank)
        ]

    def own(self, position: int) -> tuple[int, float] | None:
        """The token that stands there, and its log-probability."""
        token, logit = self._tokens[position * self.width], self._logits[position * self.width]
        return None if token == _NO_TOKEN else (token, logit + self._offsets[position])

    def __len__(self) -> int:
        return len(self._ranks)

    @overload
    def __getitem__(self, index: int) -> Logprobs: ...
    @overload
    def __getitem__(self, index: slice) -> list[Logprobs]: ...
    def __getitem__(self, index: int | slice) -> Any:
        positions = range(len(self))[index]
        if isinstance(positions, range):
            return [self[position] for position in positions]
        return {
            token: Logprob(logprob, rank, self._bytes_of(token).decode(errors="replace"))
            for token, logprob, rank in self.entries(positions)
        } or None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ScoreTable | list):
            return NotImplemented
        return len(self) == len(other) and all(ours == theirs for ours, theirs in zip(self, other, strict=True))

    def __add__(self, other: Iterable[Logprobs]) -> list[Logprobs]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Logprobs]) -> list[Logprobs]:
        return [*other, *self]

    def __repr__(self) -> str:
        return repr(list(self))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is a plain list, which needs no tokenizer."""
        return list, (list(self),)


def score_tokens(
    sampler: Sampler, logits: Logits, rows: Sequence[int], tokens: Sequence[int], count: int
) -> list[Scores]:
    """For each row, its token and the `count` likeliest. The native sum keeps these independent of the batch."""
    if isinstance(logits, torch.Tensor) and not logits.is_cpu:  # Only these rows are fetched.
        logits, rows = logits[upload(rows, logits.device)], range(len(rows))
    host = on_host(logits)
    ranked = sampler.rank(host, [Draw(row) for row in rows], max(count, 1), 1.0)
    scored = []
    for row, token, (likeliest, probs) in zip(rows, tokens, ranked, strict=True):
        values, listed = host[row], [token, *likeliest[:count]]
        offset = log(probs[0]) - float(values[likeliest[0]]) if likeliest else math.nan
        if token in likeliest:
            ahead = likeliest.index(token)
        else:
            own = values[token]
            ahead = int(np.count_nonzero(values[:token] >= own) + np.count_nonzero(values[token:] > own))
        scored.append(Scores(listed, values[listed].tolist(), offset, ahead + 1))
    return scored
