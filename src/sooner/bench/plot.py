"""A benchmark's results as a picture."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from sooner.bench.figures import Result, by_concurrency
from sooner.plotting import ACCENT, MUTED, drawing


def plot(results: Sequence[Result], title: str, path: Path) -> None:
    """A panel for each concurrency. Whiskers span the repeats' speed-ups."""
    groups = by_concurrency(results)
    with drawing(path, width=9, height=0.6 + 0.8 * len(groups) + 0.45 * len(results)) as figure:
        figure.suptitle(title)
        panels = figure.subplots(len(groups), squeeze=False, height_ratios=[len(group) for group in groups.values()])
        for (concurrency, group), [axes] in zip(groups.items(), panels, strict=True):
            for place, result in enumerate(group):
                speed, speedup = result.overall.tokens_per_second, result.overall.speedup
                axes.barh(place, speed, color=MUTED if result.configuration == result.baseline else ACCENT)
                label, end = f"  {speed:.1f}", speed
                if speedup and speedup.overall and result.configuration != result.baseline:
                    low, end = (speed * bound / speedup.overall for bound in (speedup.low, speedup.high))
                    axes.hlines(place, low, end, color="black")
                    label += f" ({speedup.overall:.2f}×)"
                axes.text(max(end, speed), place, label, va="center")
            axes.set_yticks(range(len(group)), [textwrap.fill(one.configuration.name, 45) for one in group])
            axes.set_xlabel(f"tokens per second, {concurrency} at a time")
            axes.margins(x=0.2)
            axes.invert_yaxis()
