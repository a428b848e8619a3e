"""What `sooner bench` prints."""

import json
import platform
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import psutil

from sooner.bench.advice import Advice
from sooner.bench.comparison import Comparison
from sooner.bench.figures import Figures, Result, Speedup, by_concurrency
from sooner.cli import terminal
from sooner.system import hardware

_HEADINGS = (
    *("accepted/drafted", "tokens/step", "TTFT ms", "TPOT ms", "p99 ms", "tokens/s"),
    *("speed-up", "decoding", "same text"),
)
_LEGEND = (
    "TTFT: time to the first token. TPOT: time per token after it. tokens/s and speed-up include the prompts, and\n"
    "decoding is the speed-up without them. In brackets: the worst and the best repeat.\n"
)


def as_text(comparison: Comparison, results: Sequence[Result], advice: Sequence[Advice], suggestion: str | None) -> str:
    sections = []
    for concurrency, group in by_concurrency(results).items():
        rows = [[one.configuration.name, *_cells(one.overall)] for one in group]
        sections.append(terminal.table([f"{concurrency} at a time", *_HEADINGS], rows))
        if len(group[0].categories) > 1:
            rows = [
                [name if one is group[0] else "", one.configuration.name, *_cells(one.categories[name])]
                for name in group[0].categories
                for one in group
            ]
            sections.insert(-1, terminal.table(["category", f"{concurrency} at a time", *_HEADINGS], rows, labels=2))
    counts = (
        f"{terminal.counted(len(comparison.tasks), 'prompt')}, {terminal.counted(len(comparison.finished), 'repeat')}"
    )
    of_auto = [", ".join(one.drafters) or "nothing" for one in results if one.configuration.name == "--draft auto"]
    defaults = "".join(f"--draft auto is the default, and drafts with {names}.\n" for names in of_auto[:1])
    sections += [f"{counts}. {_LEGEND}{defaults}", "".join(map(_spell_advice, advice))]
    return "\n".join(filter(None, [*sections, suggestion and f"{suggestion}\n"]))


def as_json(
    model: str,
    workload: str,
    comparison: Comparison,
    options: Mapping[str, Any],
    results: Sequence[Result],
    advice: Sequence[Advice],
    suggestion: str | None,
) -> str:
    report = {
        "versions": {"sooner": version("sooner"), "torch": version("torch"), "python": platform.python_version()},
        "hardware": {
            "system": platform.platform(),
            "processor": hardware.processor_name(),
            "cores": hardware.physical_cores(),
            "memory_bytes": psutil.virtual_memory().total,
        },
        "model": model,
        "workload": workload,
        "options": options,
        "repeats": len(comparison.finished),
        "prompts": [
            {"line": task.line, "category": task.category}
            | {name: getattr(task.params, name) for name in ("seed", "temperature", "top_k", "top_p", "max_tokens")}
            for task in comparison.tasks
        ],
        "arms": [
            {
                "name": one.configuration.name,
                **asdict(one.configuration),
                "baseline": one.baseline.name if one.baseline else None,
            }
            | {"settings": one.settings, **asdict(one.overall)}
            | {"categories": {name: asdict(figures) for name, figures in one.categories.items()}}
            for one in results
        ],
        "advice": [asdict(one) for one in advice],
        "suggestion": suggestion,
    }
    return json.dumps(report) + "\n"


def _cells(figures: Figures) -> list[str]:
    def cell(value: float | None, form: str, factor: int = 1) -> str:
        return "-" if value is None else format(value * factor, form)

    different = figures.different_texts
    return [
        f"{cell(figures.accepted_tokens, ',.0f')}/{figures.drafted_tokens:,.0f}" if figures.drafted_tokens else "-",
        cell(figures.tokens_per_step, ".2f"),
        cell(figures.ttft_seconds, ",.0f", 1000),
        cell(figures.tpot_seconds, ",.1f", 1000),
        cell(figures.tpot_p99_seconds, ",.1f", 1000),
        cell(figures.tokens_per_second, ",.1f"),
        _spell_speedup(figures.speedup),
        _spell_speedup(figures.decode_speedup),
        "-" if different is None else f"NO ({different})" if different else "yes",
    ]


def _spell_speedup(speedup: Speedup | None) -> str:
    if speedup is None:
        return "-"
    return f"{speedup.overall:.2f}x" + f" [{speedup.low:.2f}, {speedup.high:.2f}]" * (speedup.low < speedup.high)


def _spell_advice(advice: Advice) -> str:
    figures = f"{advice.tokens_per_second:,.1f} tokens/s" + (f", {advice.speedup:.2f}x" if advice.speedup else "")
    if advice.changes:
        verdict = advice.changes + ", beside the other flags that you gave" * (advice.flags != advice.changes)
    else:
        verdict = "keep the defaults" + f", apart from your own {advice.flags}" * bool(advice.flags)
    lines = [f"Recommended for {advice.concurrency} at a time ({figures}): {verdict}", *advice.reasons]
    return "\n  ".join(lines) + "\n"
