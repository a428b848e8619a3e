"""What a model's makers ask of all its replies, whatever a request's own options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from sooner.sampling.params import SamplingParams

Ids = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class ModelRules:
    """The names and meanings are those of transformers' GenerationConfig."""

    eos_token_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    stop_token_ids: Ids = ()
    """The stop strings that are special tokens, which a reply's text may leave out."""
    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    min_length: int = 0
    sequence_bias: Mapping[Ids, float] = field(default_factory=dict)
    """Is added to the logit of a sequence's last token where the text ends in the rest of it. -inf is a ban."""
    begin_suppress_tokens: Ids = ()
    no_repeat_ngram_size: int = 0

    @property
    def change_logits(self) -> bool:
        """Whether `apply` does anything."""
        return bool(self.sequence_bias or self.begin_suppress_tokens or self.no_repeat_ngram_size)

    def complete(self, params: SamplingParams, prompt_length: int, *, may_be_text: bool = False) -> SamplingParams:
        """Adds the model's stop strings, and its limit on the length if the request has none.

        `may_be_text` says that its grammar, if it has one, takes any text.
        """
        # Like the end-of-text tokens, they must not cut a structured answer short.
        if self.stop_strings and not params.ignore_eos and (may_be_text or not params.structured_outputs):
            ids = (*(params.stop_token_ids or ()), *self.stop_token_ids)
            params = replace(params, stop=(*(params.stop or ()), *self.stop_strings), stop_token_ids=ids)
        limit = self.max_new_tokens or (self.max_length or 0) - prompt_length
        if params.max_tokens is None and limit > 0:
            params = replace(params, max_tokens=max(limit, params.min_tokens))
        return params

    def shortest_text(self, prompt_length: int) -> int:
        """The length, with the prompt, below which no end-of-text token may come."""
        return self.min_length if self.min_new_tokens is None else prompt_length + self.min_new_tokens

    def apply(
        self, logits: NDArray[np.float32], tokens: Sequence[int], path: Sequence[int], prompt_length: int
    ) -> None:
        """Changes the row that follows `tokens` and then the guesses in `path`. No state is kept between rows."""
        for length, biases in self._biases.items():
            if entry := biases.get((*tokens[-length:], *path)[-length:] if length else ()):
                ids, values = entry
                known = ids < len(logits)
                logits[ids[known]] += values[known]
        if len(tokens) + len(path) == prompt_length:
            logits[[token for token in self.begin_suppress_tokens if token < len(logits)]] = -np.inf
        if 0 < (size := self.no_repeat_ngram_size) <= len(tokens) + len(path):
            text = np.array([*tokens, *path])
            ngrams = np.lib.stride_tricks.sliding_window_view(text, size)
            logits[ngrams[(ngrams[:, :-1] == ngrams[-1, 1:]).all(axis=1), -1]] = -np.inf

    @cached_property
    def _biases(self) -> dict[int, dict[Ids, tuple[NDArray[np.intp], NDArray[np.float32]]]]:
        """By the length of what precedes the biased tokens, and then by that itself."""
        grouped: dict[int, dict[Ids, dict[int, float]]] = {}
        for (*before, last), bias in self.sequence_bias.items():
            grouped.setdefault(len(before), {}).setdefault(tuple(before), {})[last] = bias
        return {
            length: {
                before: (np.array(list(biases), np.intp), np.array(list(biases.values()), np.float32))
                for before, biases in group.items()
            }
            for length, group in grouped.items()
        }


NO_RULES = ModelRules()
