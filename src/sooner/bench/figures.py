"""Turns a benchmark's samples into figures."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, quantiles

from sooner.bench.configurations import Configuration
from sooner.bench.runs import Run, Sample


@dataclass(frozen=True)
class Speedup:
    """Over all repeats, and in the worst and the best one."""

    overall: float
    low: float
    high: float


@dataclass(frozen=True)
class Figures:
    """Counts are the mean over repeats. What is unknown, or has nothing to be compared with, is None."""

    requests: float
    prompt_tokens: float | None
    cached_tokens: float | None
    output_tokens: float
    accepted_tokens: float | None
    drafted_tokens: float | None
    tokens_per_step: float | None
    ttft_seconds: float
    tpot_seconds: float | None
    """The mean over requests of the time per output token after the first."""
    tpot_p99_seconds: float | None
    tokens_per_second: float
    """Prompts' passes included. For a category, over its requests' own durations."""
    speedup: Speedup | None
    decode_speedup: Speedup | None
    """From the first token on."""
    different_texts: int | None


@dataclass(frozen=True)
class Result:
    configuration: Configuration
    baseline: Configuration | None
    settings: str
    overall: Figures
    categories: dict[str, Figures]

    @property
    def drafters(self) -> list[str]:
        """Those that ran. Of a server's, nothing is known."""
        listed = re.sub(r" \(.*?\)", "", self.settings.partition("; drafters: ")[2])
        return [name for name in listed.split(", ") if name not in ("", "none")]


@dataclass(frozen=True)
class _Pass:
    samples: Sequence[Sample]
    seconds: float

    @property
    def total(self) -> tuple[int, float]:
        return sum(one.output_tokens for one in self.samples), self.seconds

    @property
    def decoding(self) -> tuple[int, float]:
        return sum(one.decoded_tokens for one in self.samples), sum(one.decode_seconds for one in self.samples)

    def only(self, category: str) -> "_Pass":
        samples = [one for one in self.samples if one.task.category == category]
        return _Pass(samples, sum(one.first_token_seconds + one.decode_seconds for one in samples))


def summarise(configurations: Sequence[Configuration], repeats: Sequence[Sequence[Run]]) -> list[Result]:
    """A configuration's baseline is its plain twin or, among servers, the first at its concurrency."""
    passes = [
        [_Pass(runs[index].samples, runs[index].seconds) for runs in repeats] for index in range(len(configurations))
    ]
    results = []
    for configuration, ours, run in zip(configurations, passes, repeats[0], strict=True):
        peers = [other for other in configurations if other.concurrency == configuration.concurrency]
        baseline = None if len(peers) == 1 else peers[0] if configuration.url else configuration.plain
        theirs = passes[configurations.index(baseline)] if baseline else []
        names = sorted({one.task.category for part in ours for one in part.samples if one.task.category is not None})
        categories = {
            name: _figures([one.only(name) for one in ours], [one.only(name) for one in theirs]) for name in names
        }
        results.append(Result(configuration, baseline, run.settings, _figures(ours, theirs), categories))
    return results


def by_concurrency(results: Sequence[Result]) -> dict[int, list[Result]]:
    """From the lowest up."""
    concurrencies = sorted({result.configuration.concurrency for result in results})
    return {count: [one for one in results if one.configuration.concurrency == count] for count in concurrencies}


def _figures(ours: Sequence[_Pass], theirs: Sequence[_Pass]) -> Figures:
    samples = [sample for one in ours for sample in one.samples]

    def mean_total(counts: Iterable[int | None]) -> float | None:
        known = [count for count in counts if count is not None]
        return sum(known) / len(ours) if len(known) == len(samples) else None

    steps, output_tokens = mean_total(one.steps for one in samples), sum(one.output_tokens for one in samples)
    tpots = [one.decode_seconds / (one.output_tokens - 1) for one in samples if one.output_tokens > 1]
    return Figures(
        requests=len(samples) / len(ours),
        prompt_tokens=mean_total(one.prompt_tokens for one in samples),
        cached_tokens=mean_total(one.cached_tokens for one in samples),
        output_tokens=output_tokens / len(ours),
        accepted_tokens=mean_total(one.accepted_tokens for one in samples),
        drafted_tokens=mean_total(one.drafted_tokens for one in samples),
        tokens_per_step=sum(one.decoded_tokens for one in samples) / len(ours) / steps if steps else None,
        ttft_seconds=fmean(one.first_token_seconds for one in samples),
        tpot_seconds=fmean(tpots) if tpots else None,
        tpot_p99_seconds=quantiles(tpots, n=100, method="inclusive")[-1] if tpots[1:] else max(tpots, default=None),
        tokens_per_second=_rate([one.total for one in ours]),
        speedup=_speedup([one.total for one in ours], [one.total for one in theirs]),
        decode_speedup=_speedup([one.decoding for one in ours], [one.decoding for one in theirs]),
        different_texts=sum(map(_count_different, ours, theirs)) if theirs else None,
    )


def _rate(parts: Sequence[tuple[int, float]]) -> float:
    seconds = sum(seconds for _, seconds in parts)
    return sum(tokens for tokens, _ in parts) / seconds if seconds else 0.0


def _speedup(ours: Sequence[tuple[int, float]], theirs: Sequence[tuple[int, float]]) -> Speedup | None:
    ratios = [_rate([one]) / base for one, other in zip(ours, theirs, strict=False) if (base := _rate([other])) > 0]
    return Speedup(_rate(ours) / _rate(theirs), min(ratios), max(ratios)) if ratios else None


def _count_different(ours: _Pass, theirs: _Pass) -> int:
    expected = {(one.task.number, one.task.turn): one.digest for one in theirs.samples}
    return sum(one.digest != expected[one.task.number, one.task.turn] for one in ours.samples)
