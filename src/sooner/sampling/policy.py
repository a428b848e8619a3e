"""How a request turns logits into tokens, after its text and any path of guesses."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence, Set
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import torch

from sooner.errors import SoonerError, one_line
from sooner.sampling.budget import Budget
from sooner.sampling.noise import Stream, noise_key, uniform
from sooner.sampling.params import SamplingParams
from sooner.sampling.penalties import Penalties
from sooner.sampling.rules import NO_RULES, ModelRules
from sooner.sampling.sampler import Draw, Logits, Ranking, Row, Sampler, on_host

if TYPE_CHECKING:
    from sooner.sampling.grammar import Grammar

Result = TypeVar("Result")


class Policy:
    """Every result is a function of the text and the path, however the tokens were grouped into steps."""

    def __init__(
        self,
        params: SamplingParams,
        seed: int,
        tokens: Sequence[int],
        sampler: Sampler,
        vocab_size: int,
        stop_token_ids: Set[int] = frozenset(),
        grammar: Grammar | None = None,
        rules: ModelRules = NO_RULES,
        budget: Budget | None = None,
    ) -> None:
        """`tokens` holds the prompt, and grows by the output."""
        self.seed = seed
        self.tokens = tokens
        self.sampler = sampler
        self.grammar = grammar
        self.fault: str | None = None
        """Why the latest row that was adjusted cannot be drawn from, if the options are to blame."""
        self._processor = processor = params.logits_processor
        self.temperature = params.temperature if not processor else 0 if processor.is_greedy else processor.temperature
        self._filters = (self.temperature, min(params.top_k, vocab_size), params.top_p, params.min_p)
        self._vocab_size = vocab_size
        self._penalties = Penalties(params, tokens) if Penalties.are_set(params) else None
        self._rules, self._prompt_length = rules, len(tokens)
        self._early_stops = [
            (length, [token for token in ids if token < vocab_size])
            for length, ids in (
                (len(tokens) + params.min_tokens, stop_token_ids),
                (rules.shortest_text(len(tokens)), rules.eos_token_ids),
            )
            if length > len(tokens)
        ]
        """Tokens that must wait until the text has some length."""
        self.adjusts = bool(self._penalties or grammar or processor or self._early_stops or rules.change_logits)
        """Whether the model's logits need any change before the native filters."""
        self._budget = budget

    def adjusts_after(self, depth: int) -> bool:
        """The same for the row after that many guesses. A budget changes only a few rows."""
        return self.adjusts or bool(
            self._budget and self._budget.may_force(len(self.tokens) - self._prompt_length + depth)
        )

    def adjusts_within(self, depth: int) -> bool:
        """For any row up to that one."""
        return self.adjusts or bool(self._budget and any(map(self.adjusts_after, range(depth + 1))))

    def draw(self, row: int, depth: int, *, noisy: bool = True) -> Draw:
        """How the model's own token is drawn after `depth` guesses."""
        if self.temperature == 0 or not noisy:
            return Draw(row)
        return Draw(row, *self._filters, noise_key(self.seed, Stream.TARGET, len(self.tokens) + depth))

    def keyed_draw(self, row: int, stream: Stream, node: int) -> Draw:
        """What `pick` would take from the row's `probs`, for a request that samples and adjusts nothing."""
        return Draw(row, *self._filters, noise_key(self.seed, stream, len(self.tokens), node, 0))

    def adjust(self, logits: Row, path: Sequence[int], *, is_draft: bool = False) -> Row:
        """A changed copy of a row, as wide as the target's. It is all NaN if that fails."""
        row = np.full(self._vocab_size, -np.inf, np.float32)
        row[: len(logits)] = logits
        self.fault = None
        if not math.isfinite(row.max()):  # A mask must not hide that the model failed.
            return row
        try:
            row = self._apply_rules(row, path, is_draft)
            if not math.isfinite(row.max()):
                self.fault = "the sampling options leave no token to draw; loosen them"
        except Exception as error:
            cause = f"the logits processor failed ({type(error).__name__}: {one_line(error)}); correct it"
            self.fault = str(error) if isinstance(error, SoonerError) else cause
            row = np.full(self._vocab_size, np.nan, np.float32)
        return row

    def probs(self, logits: Logits, path: Sequence[int], *, is_draft: bool = False) -> Row | None:
        """The distribution that a row leads to under all options, or None if nothing can be drawn."""
        row = self.adjust(on_host(logits), path, is_draft=is_draft)
        if not math.isfinite(top := row.max()):
            return None
        if self.temperature == 0:
            return np.eye(1, len(row), int(row.argmax()), np.float32).ravel()
        [kept] = self.sampler.filter(row[None], [Draw(0, *self._filters)])
        with np.errstate(over="ignore"):
            weights: Row = np.exp((kept - top) / np.float32(min(max(self.temperature, 1e-10), 1e10)))
        weights /= weights.sum()
        return weights

    def uniform(self, stream: Stream, node: int) -> float:
        """Like `pick`, this is keyed on the step, so that what one step inspected never recurs in the next."""
        return uniform(noise_key(self.seed, stream, len(self.tokens), node))

    def pick(self, weights: Row, stream: Stream, node: int, order: int = 0) -> int:
        """A token, drawn in proportion to `weights`."""
        key = noise_key(self.seed, stream, len(self.tokens), node, order)
        with np.errstate(divide="ignore"):
            logits = np.log(np.asarray(weights, np.float32))
        return self.sampler.draw(logits[None], [Draw(0, 1.0, key=key)])[0]

    def _apply_rules(self, row: Row, path: Sequence[int], is_draft: bool) -> Row:
        if (token := self._forced_by_budget(path)) is not None:
            return np.where(np.arange(len(row)) == token, np.float32(0), np.float32(-np.inf))
        self._rules.apply(row, self.tokens, path, self._prompt_length)
        if self._penalties:
            self._penalties.apply(row, path)
        if self.grammar:
            self.grammar.at(path).mask(row)
        for length, ids in self._early_stops:
            if len(self.tokens) + len(path) < length:
                stops = row[ids]
                row[ids] = -np.inf
                if row.max() == -np.inf:  # A finished grammar has the last word.
                    row[ids] = stops
        if self._processor and not (is_draft and self._processor._reads_text):
            processed = self._processor._process_after(torch.from_numpy(row)[None], self.tokens, path)
            row = processed.detach().to("cpu", torch.float32).reshape(len(row)).contiguous().numpy()
        return row

    def _forced_by_budget(self, path: Sequence[int]) -> int | None:
        if not self._budget or not self._budget.may_force(len(self.tokens) - self._prompt_length + len(path)):
            return None
        return self._budget.forced([*self.tokens[self._prompt_length :], *path])


class Site(NamedTuple):
    """A row of logits, and the guessed tokens that it follows."""

    policy: Policy
    row: int
    path: Sequence[int]


def draw_tokens(logits: Logits, sites: Sequence[Site]) -> list[int]:
    """What plain decoding would write at each site."""
    return _at_sites(logits, sites, sites[0].policy.sampler.draw, noisy=True, is_draft=False) if sites else []


def rank_guesses(logits: Logits, sites: Sequence[Site], count: int, sharpness: float, *, noisy: bool) -> list[Ranking]:
    """`Sampler.rank` of a drafter's logits under each request's options; if `noisy`, with the target's noise too."""
    rank = sites[0].policy.sampler.rank
    return _at_sites(logits, sites, lambda rows, draws: rank(rows, draws, count, sharpness), noisy, is_draft=True)


def _at_sites(
    logits: Logits,
    sites: Sequence[Site],
    kernel: Callable[[Logits, Sequence[Draw]], list[Result]],
    noisy: bool,
    is_draft: bool,
) -> list[Result]:
    """Rows that need no adjusting share one call."""
    draws = [
        policy.draw(row, len(path), noisy=noisy) for policy, row, path in sites if not policy.adjusts_after(len(path))
    ]
    shared = iter(kernel(logits, draws) if draws else ())
    return [
        kernel(
            policy.adjust(on_host(logits[row]), path, is_draft=is_draft)[None], [policy.draw(0, len(path), noisy=noisy)]
        )[0]
        if policy.adjusts_after(len(path))
        else next(shared)
        for policy, row, path in sites
    ]
