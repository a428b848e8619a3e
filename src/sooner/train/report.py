"""Measures a trained drafter in the real engine, and writes its model card and curves."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sooner import plotting
from sooner.bench.comparison import EngineComparison
from sooner.bench.configurations import Configuration
from sooner.bench.figures import summarise
from sooner.bench.workload import Task
from sooner.models.sources import Source
from sooner.sampling.params import SamplingParams
from sooner.system import hardware
from sooner.system.files import write_atomically
from sooner.train.recipe import KINDS, Recipe
from sooner.train.trainer import History

TREE_NODES = 16
PAYS_FROM = 1.05
"""Less than this is within the noise of so short a measurement."""


class Measurement(NamedTuple):
    tokens_per_step: float
    """With a tree of TREE_NODES."""
    speedup: float
    """Of decoding, at the planner's size."""
    prompts: int
    engine: str

    def __str__(self) -> str:
        return (
            f"{self.tokens_per_step:.2f} tokens per step with a tree of {TREE_NODES}, and {self.speedup:.2f}x plain "
            f"speed at the planner's size (alone, greedy, on {self.prompts} held-out prompt{'s' * (self.prompts > 1)})"
        )


def measure(recipe: Recipe, options: Mapping[str, Any], prompts: Sequence[list[int]], max_tokens: int) -> Measurement:
    params = SamplingParams(temperature=0, max_tokens=max_tokens)
    tasks = [Task(number, None, prompt, params, number=number) for number, prompt in enumerate(prompts)]
    alone = Configuration({"draft": ["none", recipe.out]})
    configurations = [alone.plain, alone, Configuration({**alone.options, "draft_tokens": TREE_NODES})]
    comparison = EngineComparison(recipe.model, options, configurations, tasks, repeats=1)
    comparison.run()
    plain, planned, tree = summarise(configurations, comparison.finished)
    speedup = planned.overall.decode_speedup
    engine = f"{plain.settings.partition(';')[0].rpartition(': ')[2]}; {hardware.processor_name()}"
    return Measurement(tree.overall.tokens_per_step or 1.0, speedup.overall if speedup else 1.0, len(prompts), engine)


def write_card(recipe: Recipe, method: str, source: Source, history: History, measurement: Measurement) -> None:
    target, lora = source.name, " --lora ITS_ADAPTER" * bool(source.adapter)
    is_local = Path(target).exists()
    name = Path(target).resolve().name if is_local else target
    lines = [
        "---",
        "library_name: speculators",
        *[f"base_model: {name}"] * (not is_local),
        f"tags: [speculative-decoding, {method}, sooner]",
        "---",
        "",
        f"# {KINDS[method]} drafter for {name}",
        "",
        "It guesses tokens for that model alone, and changes only its speed.",
        "",
        "```sh",
        f"sooner serve {'MODEL' if is_local else name}{lora} --draft THIS_DRAFTER",
        "```",
        "",
        f"Measured: {measurement}. Engine: {measurement.engine}.",
        "",
        f"Trained with Sooner on {'recorded' if recipe.keep_answers else 'generated'} answers, in {history.step:,} "
        f"steps and {history.seconds / 60:.0f} minutes. These are the weights of step {history.best_step:,}, which did "
        "best on the held-out prompts. A drafter can reproduce phrases of its training data.",
        *["", "![Loss and held-out acceptance](curves.svg)"] * plotting.can_plot(),
    ]
    write_atomically(recipe.out / "README.md", "".join(f"{line}\n" for line in lines).encode())


def plot_curves(history: History, path: Path) -> None:
    with plotting.drawing(path, width=9, height=3.2) as figure:
        losses, acceptance = figure.subplots(1, 2)
        losses.plot(range(1, len(history.losses) + 1), history.losses, color=plotting.MUTED)
        losses.set(xlabel="step", ylabel="training loss")
        acceptance.plot(list(history.acceptance), list(history.acceptance.values()), marker=".", color=plotting.ACCENT)
        acceptance.set(xlabel="step", ylabel="held-out tokens per step, as a chain")
