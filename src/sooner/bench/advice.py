"""Which flags a benchmark's results speak for."""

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
    """Empty for the defaults; for servers, the fastest one's name."""
    tokens_per_second: float
    speedup: float | None


def advise(results: Sequence[Result], common: Mapping[str, Any]) -> list[Advice]:
    """One piece for each concurrency at which there was a choice. `common` holds the flags that all had."""
    advice = []
    for concurrency, group in by_concurrency(results).items():
        rivals = [one for one in group if one.baseline and _is_usable(one)]
        if not rivals:
            continue
        fastest = max(one.overall.tokens_per_second for one in rivals)
        near = [one for one in rivals if one.overall.tokens_per_second * CLEAR_LEAD >= fastest]
        best = min(near, key=lambda one: (_tuning(one), -one.overall.tokens_per_second))
        options = {name: value for name, value in {**common, **best.configuration.options}.items() if value != ["auto"]}
        if concurrency > Options.max_batch:  # The configuration ran with room for all its requests.
            options.setdefault("max_batch", concurrency)
        flags, speedup = (
            best.configuration.name if best.configuration.url else format_flags(options),
            best.overall.speedup,
        )
        advice.append(Advice(concurrency, flags, best.overall.tokens_per_second, speedup.overall if speedup else None))
    return advice


def _is_usable(result: Result) -> bool:
    return not str(result.configuration.options.get("verifier")).startswith("synthetic")


def _tuning(result: Result) -> tuple[bool, int]:
    options = result.configuration.options
    return "draft_tokens" in options, sum(value != ["auto"] for value in options.values())
