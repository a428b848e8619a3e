"""Checks of single options. Each returns the value in its plain form, or raises an error that names the option."""

import contextlib
import math
import operator
from collections.abc import Collection
from numbers import Real
from typing import Any

from sooner.errors import OptionError, suggest


def check_integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    is_integer = hasattr(value, "__index__") and not isinstance(value, bool)
    if is_integer and value >= low and (high is None or value <= high):
        return operator.index(value)
    wanted = f"at least {low}" if high is None else f"from {low} to {high}"
    raise OptionError(f"{name} must be a whole number {wanted}, not {value!r}")


def check_number(name: str, value: Any, low: float, high: float = math.inf, *, above: bool = False) -> float:
    """Only finite numbers pass. `above` excludes `low`."""
    if isinstance(value, Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):
            number = float(value)
            if math.isfinite(number) and (low < number <= high or (number == low and not above)):
                return number
    wanted = f"{'above' if above else 'at least'} {low:g}" + (f" and at most {high:g}" if high < math.inf else "")
    raise OptionError(f"{name} must be a number {wanted}, not {value!r}")


def check_seed(seed: Any) -> int:
    return check_integer("seed", seed, -(2**63), 2**64 - 1)


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise OptionError(f"{name} cannot be {value!r}; {suggest(str(value), choices)}")


def check_switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise OptionError(f"{name} must be true or false, not {value!r}")
    return value
