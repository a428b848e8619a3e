"""The table and the chart for the results of race.py."""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import harmonic_mean
from typing import Any

import harness
from race import SOONER, Entrant, best_of, entrant_of

from sooner import plotting

Results = list[dict[str, Any]]
DECODING, TOTAL, FIRST_TOKEN = "decode_tok_s", "total_tok_s", "mean_ttft_s"
LABELS = {DECODING: "", TOTAL: ", total", FIRST_TOKEN: ", first token in seconds"}


def measures_of(trial: str) -> tuple[str, ...]:
    if trial == "Prefill" or trial.endswith("at a time"):
        return (FIRST_TOKEN if trial == "Prefill" else TOTAL,)
    return (DECODING,) if trial in ("Plain decoding", "Chat") else (DECODING, FIRST_TOKEN)


def speeds(results: Results, entrant: Entrant, key: str) -> list[float]:
    return [1 / one[key] if key == FIRST_TOKEN else one[key] for one in results if entrant_of(one) == entrant]


def figure_of(own: list[float], key: str) -> str:
    return f"{1 / harmonic_mean(own):.2f}" if key == FIRST_TOKEN else f"{harmonic_mean(own):.1f}"


def ratio(ours: list[float], theirs: list[float]) -> str:
    """Over the rounds that both ran."""
    pairs = list(zip(ours, theirs, strict=False))
    rounds, means = [one / other for one, other in pairs], [harmonic_mean(own) for own in zip(*pairs, strict=True)]
    return f"**{means[0] / means[1]:.2f}×**" + f" [{min(rounds):.2f}, {max(rounds):.2f}]" * (len(rounds) > 1)


def table_rows(trial: str, weights: str, results: Results, peers: list[str]) -> list[list[str]]:
    rivals, rows = {one["engine"]: best_of(one["engine"], results) for one in results if one["engine"] != SOONER}, []
    for key in measures_of(trial):
        theirs = {peer: speeds(results, rival, key) for peer, rival in rivals.items()}
        cells = {peer: f"{figure_of(theirs[peer], key)} ({one.file}, {one.mode})" for peer, one in rivals.items()}
        for own in dict.fromkeys(entrant_of(one) for one in results if one["engine"] == SOONER):
            ours, flags = speeds(results, own, key), f", {own.mode}" * (own.mode not in ("no flags", "plain"))
            lead = ratio(ours, max(theirs.values(), key=harmonic_mean))
            name = f"{trial}, {weights}{flags}{LABELS[key]}"
            rows.append([name, figure_of(ours, key), *(cells.get(peer, "") for peer in peers), lead])
    return rows


def draw(races: dict[tuple[str, str], Results], peers: list[str], path: Path) -> None:
    """Sooner without flags, against the peer that is fastest over these races."""
    shown = {key: results for trial in ("Chat", "Code editing") for key, results in races.items() if key[0] == trial}

    def heights(engine: str) -> list[float]:
        return [
            harmonic_mean(speeds(results, entrant, DECODING))
            for (_, weights), results in shown.items()
            for entrant in [Entrant(SOONER, weights, "no flags") if engine == SOONER else best_of(engine, results)]
        ]

    peer = max(peers, key=lambda engine: harmonic_mean(heights(engine)))
    ours, theirs = heights(SOONER), heights(peer)
    leads = [f"{own:.0f}  ({own / other:.1f}×)" for own, other in zip(ours, theirs, strict=True)]
    with plotting.drawing(path, width=8, height=3) as figure:
        axes, places = figure.subplots(), range(len(shown))
        bars = axes.barh([place - 0.2 for place in places], ours, 0.38, label=SOONER, color=plotting.ACCENT)
        axes.bar_label(bars, leads, padding=4, weight="bold")
        bars = axes.barh([place + 0.2 for place in places], theirs, 0.38, label=peer, color=plotting.MUTED)
        axes.bar_label(bars, fmt="%.0f", padding=4)
        axes.set_yticks(places, [f"{trial}, {weights}" for trial, weights in shown])
        axes.set(xlabel="Tokens per second while decoding (more is better)", xlim=(0, 1.22 * max(ours)))
        axes.invert_yaxis()
        axes.legend(frameon=False, loc="upper right")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", nargs="?", type=plotting.check_plot_path)
    arguments = parser.parse_args()

    races, peers = defaultdict(list), set()
    for one in map(json.loads, arguments.results.read_text().splitlines()):
        races[one["trial"], one["weights"]].append(one)
        peers.add(one["engine"])
    peers = sorted(peers - {SOONER})
    rows = [row for (trial, weights), results in races.items() for row in table_rows(trial, weights, results, peers)]
    harness.print_table(["Tokens per second", SOONER, *peers, "Against the faster"], rows)
    if arguments.chart:
        draw(races, peers, arguments.chart)


if __name__ == "__main__":
    main()
