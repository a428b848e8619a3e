"""The options of one request."""

import contextlib
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, Self

from sooner.errors import OptionError, suggest


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to sample and when to stop, under vLLM's field names. Temperature applies before top-k, then top-p."""

    temperature: float = 1.0
    """0 is greedy."""
    top_k: int = 0
    """Keep the k likeliest tokens and their ties; 0 or -1 keeps all."""
    top_p: float = 1.0
    """Keep the likeliest tokens until their probabilities sum to this."""
    seed: int | None = None
    max_tokens: int | None = None
    """None runs to the end of the context."""
    stop: str | Sequence[str] | None = ()
    stop_token_ids: Sequence[int] | None = ()
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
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
            "temperature": check_number("temperature", self.temperature, 0),
            "top_k": check_integer("top_k", self.top_k, -1),
            "top_p": check_number("top_p", self.top_p, 0, 1, above=True),
            "stop": _check_stop(self.stop),
            "stop_token_ids": _check_token_ids("stop_token_ids", self.stop_token_ids),
        }
        if self.seed is not None:
            checked["seed"] = check_seed(self.seed)
        if self.max_tokens is not None:
            checked["max_tokens"] = check_integer("max_tokens", self.max_tokens, 1)
        if not isinstance(self.prediction, str | None):
            checked["prediction"] = _check_token_ids("prediction", self.prediction)
        if not isinstance(self.cache_salt, str | None):
            raise OptionError(f"cache_salt must be text, not {self.cache_salt!r}")
        for name in ("include_stop_str_in_output", "ignore_eos", "skip_special_tokens", "speculate"):
            if not isinstance(getattr(self, name), bool):
                raise OptionError(f"{name} must be true or false, not {getattr(self, name)!r}")
        for name, value in checked.items():
            object.__setattr__(self, name, value)


def check_integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    """`value` as an int, or an error that names the option and its range."""
    is_integer = hasattr(value, "__index__") and not isinstance(value, bool)
    if is_integer and value >= low and (high is None or value <= high):
        return operator.index(value)
    wanted = f"at least {low}" if high is None else f"from {low} to {high}"
    raise OptionError(f"{name} must be a whole number {wanted}, not {value!r}")


def check_number(name: str, value: Any, low: float, high: float = math.inf, *, above: bool = False) -> float:
    """`value` as a finite float, or an error that names the option and its range. `above` excludes `low`."""
    if isinstance(value, Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):
            number = float(value)
            if math.isfinite(number) and (low < number <= high or (number == low and not above)):
                return number
    wanted = f"{'above' if above else 'at least'} {low:g}" + (f" and at most {high:g}" if high < math.inf else "")
    raise OptionError(f"{name} must be a number {wanted}, not {value!r}")


def check_seed(seed: Any) -> int:
    return check_integer("seed", seed, -(2**63), 2**64 - 1)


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
