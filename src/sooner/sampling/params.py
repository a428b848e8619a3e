"""The options of one request."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Self

from sooner.checks import check_integer, check_number, check_seed, check_switch
from sooner.errors import OptionError, suggest
from sooner.sampling.structure import StructuredOutputs

if TYPE_CHECKING:
    from sooner.sampling.processors import LogitsProcessor

MAX_LOGPROBS = 20
MAX_SAMPLES = 4096
MAX_BIAS = 1e30
_LEAST_TOP_P = 1e-9
"""It stands for 0, and is below the share of the likeliest token of any vocabulary."""


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to sample and when to stop, under vLLM's field names.

    The order is: the model's own bans and biases, `logit_bias`, penalties, grammar, `min_tokens`, the processor's
    filter, temperature, top-k, top-p, min-p.
    """

    n: int = 1
    """Replies to each prompt. The i-th has the seed `seed + i`."""
    temperature: float = 1.0
    """0 is greedy."""
    top_k: int = 0
    """Keep the k likeliest tokens and their ties; 0 or -1 keeps all."""
    top_p: float = 1.0
    """Keep the likeliest tokens until their probabilities sum to this. 0 keeps just the likeliest."""
    min_p: float = 0.0
    """Keep the tokens that are at least this share as likely as the likeliest."""
    repetition_penalty: float = 1.0
    """Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the output."""
    presence_penalty: float = 0.0
    """Is taken from the logit of each token in the output."""
    frequency_penalty: float = 0.0
    """The same, once for each occurrence."""
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)
    logits_processor: LogitsProcessor | None = None
    """Its filter is applied, and its temperature or greediness replaces `temperature`."""
    structured_outputs: StructuredOutputs | Mapping[str, Any] | None = field(default=None, hash=False)
    seed: int | None = None
    min_tokens: int = 0
    """Tokens to write before any stop applies."""
    max_tokens: int | None = None
    """None runs to the end of the context, or to the limit in the model's generation_config.json."""
    thinking_token_budget: int | None = None
    """In a chat, reasoning is closed after this many tokens. They count towards `max_tokens`."""
    stop: str | Sequence[str] | None = ()
    stop_token_ids: Sequence[int] | None = ()
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    """Report each token's log-probability under the model itself, and that of this many likeliest tokens."""
    prompt_logprobs: int | None = None
    """The same for the prompt, which is then computed in full, without the prefix cache."""
    cache_salt: str | None = None
    """Requests share cached prefixes and learned drafts only with requests of the same salt."""
    prediction: str | Sequence[int] | None = None
    """Text or token ids that the answer is expected to resemble. It changes the speed alone."""
    speculate: bool = True

    def __new__(cls, *args: Any, **options: Any) -> Self:
        known = [field.name for field in fields(cls)]
        for name in options:
            if name not in known:
                raise OptionError(f"unknown sampling option {name!r}; {suggest(name, known)}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {
            "n": check_integer("n", self.n, 1, MAX_SAMPLES),
            "temperature": check_number("temperature", self.temperature, 0),
            "top_k": check_integer("top_k", self.top_k, -1),
            "top_p": check_number("top_p", self.top_p, 0, 1) or _LEAST_TOP_P,
            "min_p": check_number("min_p", self.min_p, 0, 1),
            "repetition_penalty": check_number("repetition_penalty", self.repetition_penalty, 0.001, 1000),
            "presence_penalty": check_number("presence_penalty", self.presence_penalty, -2, 2),
            "frequency_penalty": check_number("frequency_penalty", self.frequency_penalty, -2, 2),
            "logit_bias": _check_bias(self.logit_bias),
            "structured_outputs": StructuredOutputs.from_option(self.structured_outputs),
            "stop": _check_stop(self.stop),
            "stop_token_ids": _check_token_ids("stop_token_ids", self.stop_token_ids),
        }
        if self.seed is not None:
            checked["seed"] = check_seed(self.seed)
        if self.max_tokens is not None:
            checked["max_tokens"] = check_integer("max_tokens", self.max_tokens, 1)
        if self.thinking_token_budget is not None:
            checked["thinking_token_budget"] = check_integer("thinking_token_budget", self.thinking_token_budget, 0)
        checked["min_tokens"] = check_integer("min_tokens", self.min_tokens, 0, self.max_tokens)
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self, name) is not None:
                checked[name] = check_integer(name, getattr(self, name), 0, MAX_LOGPROBS)
        if not isinstance(self.prediction, str | None):
            checked["prediction"] = _check_token_ids("prediction", self.prediction)
        if not isinstance(self.cache_salt, str | None):
            raise OptionError(f"cache_salt must be text, not {self.cache_salt!r}")
        for name in ("include_stop_str_in_output", "ignore_eos", "skip_special_tokens", "speculate"):
            check_switch(name, getattr(self, name))
        _check_processor(self.logits_processor)
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def split(self) -> list[Self]:
        """The options of each of the `n` replies."""
        if self.n == 1:
            return [self]
        return [replace(self, n=1, seed=None if self.seed is None else (self.seed + i) % 2**64) for i in range(self.n)]


def _check_processor(processor: Any) -> None:
    if processor is not None:
        from sooner.sampling.processors import LogitsProcessor

        if not isinstance(processor, LogitsProcessor):
            raise OptionError(f"logits_processor must be a sooner.sampling.LogitsProcessor, not {processor!r}")


def _check_bias(bias: Any) -> dict[int, float] | None:
    if not isinstance(bias, Mapping | None):
        raise OptionError(f"logit_bias must be a mapping of token ids to numbers, not {bias!r}")
    checked = {}
    for token, value in (bias or {}).items():
        is_spelled = isinstance(token, str) and token.isascii() and token.isdigit() and len(token) < 20  # as in JSON
        token = check_integer("each id in logit_bias", int(token) if is_spelled else token, 0)
        is_ban = isinstance(value, float) and value == -math.inf
        checked[token] = value if is_ban else check_number("each value in logit_bias", value, -MAX_BIAS, MAX_BIAS)
    return checked or None


def _check_stop(stop: Any) -> tuple[str, ...]:
    strings = () if stop is None else (stop,) if isinstance(stop, str) else stop
    if not isinstance(strings, Sequence) or not all(isinstance(string, str) and string for string in strings):
        raise OptionError(f"stop must be a non-empty string or a list of them, not {stop!r}")
    return tuple(strings)


def _check_token_ids(name: str, ids: Any) -> tuple[int, ...]:
    if ids is None:
        return ()
    if not isinstance(ids, Sequence | set | frozenset) or isinstance(ids, str):
        raise OptionError(f"{name} must be a list of token ids, not {ids!r}")
    return tuple(check_integer(f"each id in {name}", token, 0) for token in ids)
