"""Which flags a benchmark's results speak for, and why."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sooner.bench.configurations import format_flags
from sooner.bench.figures import Result, by_concurrency
from sooner.options import Options

CLEAR_LEAD = 1.05
"""Within this of the fastest, the simpler configuration is advised: a benchmark's noise is no reason to tune."""


@dataclass(frozen=True)
class Advice:
    concurrency: int
    flags: str
    """With those that every configuration had. For servers, the name of the one to use."""
    changes: str
    """The part of `flags` that the benchmark chose. Empty if it speaks for the defaults."""
    tokens_per_second: float
    speedup: float | None
    reasons: list[str]
    """Why faster configurations were passed over, and what else to know about this one."""


def advise(results: Sequence[Result], common: Mapping[str, Any]) -> list[Advice]:
    """One piece for each concurrency at which there was a choice. `common` holds the flags that all had."""
    advice = []
    for concurrency, group in by_concurrency(results).items():
        if not (best := choose(group)):
            continue
        own = {name: value for name, value in best.configuration.options.items() if value != ["auto"]}
        if concurrency > Options.max_batch and "max_batch" not in common:  # It ran with room for all its requests.
            own.setdefault("max_batch", concurrency)
        server = best.configuration.url and best.configuration.name
        flags, changes = (server or format_flags(one) for one in ({**common, **own}, own))
        speed, speedup = best.overall.tokens_per_second, best.overall.speedup
        reasons = [_passed_over(one, best) for one in group if one.overall.tokens_per_second > speed] + _caveats(best)
        advice.append(Advice(concurrency, flags, changes, speed, speedup.overall if speedup else None, reasons))
    return advice


def choose(group: Sequence[Result]) -> Result | None:
    """Among results at one concurrency."""
    rivals = [one for one in group if one.baseline and not _is_simulated(one)]
    fastest = max((one.overall.tokens_per_second for one in rivals), default=0)
    near = [one for one in rivals if one.overall.tokens_per_second * CLEAR_LEAD >= fastest]
    return min(near, key=lambda one: (_tuning(one), -one.overall.tokens_per_second), default=None)


def _passed_over(faster: Result, best: Result) -> str:
    lead = faster.overall.tokens_per_second / best.overall.tokens_per_second - 1
    fact = f"{faster.configuration.name} was {f'{lead:.0%}' if lead >= 0.01 else 'under 1%'} faster"
    if _is_simulated(faster):
        return f"{fact}, but its verifier only pretends that guesses pass, so its text is of no use."
    return f"{fact}, but up to {CLEAR_LEAD - 1:.0%} can be noise, so the simpler setting is preferred."


def _caveats(best: Result) -> list[str]:
    speedup, caveats = best.overall.speedup, []
    if best.configuration.is_plain:
        caveats.append("Speculation, as it was tried here, was not clearly faster than plain decoding.")
    if speedup and speedup.low < 1 and speedup.overall > CLEAR_LEAD:
        caveats.append("It was the slower one in at least one repeat; raise --repeats or --count to be sure.")
    if best.overall.different_texts and best.baseline:
        caveats.append(f"Some of its answers differ from those of {best.baseline.name}.")
    return caveats


def _is_simulated(result: Result) -> bool:
    return str(result.configuration.options.get("verifier")).startswith("synthetic")


def _tuning(result: Result) -> tuple[bool, int]:
    options = result.configuration.options
    return "draft_tokens" in options, sum(value != ["auto"] for value in options.values())
