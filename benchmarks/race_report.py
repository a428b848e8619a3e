"""The tables and the chart for the results of against_llama_cpp.py."""

import argparse
import json
from pathlib import Path
from statistics import harmonic_mean
from typing import Any

import harness
from against_llama_cpp import TRIALS

from sooner import plotting

NAMES = {"auto": "bf16", "int8": "int8 / Q8_0", "int4": "int4 / Q4_0"}
ROWS = (
    ("Plain decoding", "decode_tok_s", ""),
    ("Prefill", "mean_ttft_s", ", seconds"),
    *(
        (trial, key, label)
        for trial in ("Chat", "Code editing")
        for key, label in (("decode_tok_s", ""), ("total_tok_s", ", total"))
    ),
    *((trial, "total_tok_s", ", total") for trial, setting in TRIALS.items() if setting.concurrency > 1),
)


def paired(results: list[dict[str, Any]], trial: str, weights: str, key: str) -> tuple[list[float], list[float], str]:
    """Both engines' speeds in each round, and the mode that llama.cpp kept."""
    runs = [one for one in results if (one["trial"], one["weights"]) == (trial, weights)]
    mode = max(
        (one for one in runs if one["round"] == 0 and one["mode"] != "Sooner"), key=lambda one: one["total_tok_s"]
    )["mode"]
    ours, theirs = (
        [1 / one[key] if key == "mean_ttft_s" else one[key] for one in runs if one["mode"] == name]
        for name in ("Sooner", mode)
    )
    return ours, theirs, mode


def cell(results: list[dict[str, Any]], trial: str, weights: str, key: str) -> str:
    ours, theirs, _ = paired(results, trial, weights, key)
    ratios, means = (
        [one / other for one, other in zip(ours, theirs, strict=True)],
        list(map(harmonic_mean, (ours, theirs))),
    )
    figures = " / ".join(f"{1 / mean if key == 'mean_ttft_s' else mean:.1f}" for mean in means)
    return f"{figures} = **{means[0] / means[1]:.1f}×**" + f" [{min(ratios):.1f}, {max(ratios):.1f}]" * (
        len(ratios) > 1
    )


def draw(results: list[dict[str, Any]], path: Path) -> None:
    with plotting.drawing(path, width=9, height=2.8) as figure:
        for axes, trial in zip(
            figure.subplots(1, 3, sharey=True), ("Plain decoding", "Chat", "Code editing"), strict=True
        ):
            speeds = [
                list(map(harmonic_mean, paired(results, trial, weights, "decode_tok_s")[:2])) for weights in NAMES
            ]
            for side, (label, colour) in enumerate((("Sooner", plotting.ACCENT), ("llama.cpp", plotting.MUTED))):
                places = [place + 0.4 * side - 0.2 for place in range(len(NAMES))]
                bars = axes.bar(places, [pair[side] for pair in speeds], 0.38, color=colour, label=label)
                axes.bar_label(bars, fmt="%.0f")
            axes.set_xticks(range(len(NAMES)), NAMES.values(), fontsize=9)
            axes.set_title(trial)
        figure.axes[0].set_ylabel("tokens per second, decoding")
        figure.axes[0].legend(frameon=False, loc="upper left")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", nargs="?", type=plotting.check_plot_path)
    arguments = parser.parse_args()

    results = [json.loads(line) for line in arguments.results.read_text().splitlines()]
    formats = {one["weights"]: NAMES.get(one["weights"], one["weights"]) for one in results}
    raced = [row for row in ROWS if any(one["trial"] == row[0] for one in results)]
    rows = [
        [trial + label, *(cell(results, trial, weights, key) for weights in formats)] for trial, key, label in raced
    ]
    for trial in ("Chat", "Code editing"):
        rows.append(
            [f"The peer's mode: {trial.lower()}", *(paired(results, trial, one, "total_tok_s")[2] for one in formats)]
        )
    harness.print_table(["Sooner / the peer", *formats.values()], rows)
    if arguments.chart:
        draw(results, arguments.chart)


if __name__ == "__main__":
    main()
