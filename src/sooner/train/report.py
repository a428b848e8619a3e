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
from sooner.speculation.draft_choices import ModelChoice
from sooner.system import hardware
from sooner.system.files import write_atomically
from sooner.train.history import History
from sooner.train.recipe import DISTILL, KINDS, Recipe

TREE_NODES = 16
PAYS_FROM = 1.05
"""Less than this is within the noise of so short a measurement."""


class Gain(NamedTuple):
    """Of a draft model over the one that it was tuned from."""

    agreement_before: float
    agreement: float
    tokens_per_step_before: float

    def __str__(self) -> str:
        return (
            f"Held-out agreement with the model's first choice: {self.agreement_before:.1%} before, "
            f"{self.agreement:.1%} after. Before, {self.tokens_per_step_before:.2f} tokens per step"
        )


class Measurement(NamedTuple):
    tokens_per_step: float
    """With a tree of TREE_NODES."""
    speedup: float
    """Of decoding, at the planner's size."""
    prompts: int
    engine: str
    gain: Gain | None = None

    def __str__(self) -> str:
        return f"{self.gain}; after, " * bool(self.gain) + (
            f"{self.tokens_per_step:.2f} tokens per step with {TREE_NODES} guesses a step, and {self.speedup:.2f}x the "
            "speed of plain decoding when Sooner chooses how many to make "
            f"(this drafter alone, greedy, on {self.prompts} held-out prompt{'s' * (self.prompts > 1)})"
        )

    @property
    def setback(self) -> str | None:
        """Why a tuned draft model is not to be preferred to its start."""
        if self.gain and self.tokens_per_step <= self.gain.tokens_per_step_before:
            return "Agreement rose, but tokens per step did not, so this is not shown to be better than its start."
        return None


def measure(
    recipe: Recipe, history: History, options: Mapping[str, Any], prompts: Sequence[list[int]], max_tokens: int
) -> Measurement:
    params = SamplingParams(temperature=0, max_tokens=max_tokens)
    tasks = [Task(number, None, prompt, params, number=number) for number, prompt in enumerate(prompts)]
    alone = Configuration({"draft": ["none", recipe.out]})
    configurations = [alone.plain, alone, Configuration({**alone.options, "draft_tokens": TREE_NODES})]
    if recipe.method == DISTILL and recipe.init:
        configurations.append(Configuration({"draft": ["none", ModelChoice(recipe.init)], "draft_tokens": TREE_NODES}))
    comparison = EngineComparison(recipe.model, options, configurations, tasks, repeats=1)
    comparison.run()
    plain, planned, tree, *start = summarise(configurations, comparison.finished)
    speedup = planned.overall.decode_speedup
    engine = f"{plain.settings.partition(';')[0].rpartition(': ')[2]}; {hardware.processor_name()}"
    gain = None
    if start:
        gain = Gain(history.acceptance[0], history.kept_score, start[0].overall.tokens_per_step or 1.0)
    tokens_per_step = tree.overall.tokens_per_step or 1.0
    return Measurement(tokens_per_step, speedup.overall if speedup else 1.0, len(prompts), engine, gain)


def write_card(recipe: Recipe, method: str, source: Source, history: History, measurement: Measurement) -> None:
    lora, name, is_local = " --lora ITS_ADAPTER" * bool(source.adapter), *_public_name(source.name)
    base, is_base_local = _public_name(str(recipe.init)) if method == DISTILL else (name, is_local)
    kept = f"step {history.kept_step:,}" if history.kept_step else "an earlier run on fewer answers"
    lines = [
        "---",
        f"library_name: {'transformers' if method == DISTILL else 'speculators'}",
        *[f"base_model: {base}"] * (not is_base_local),
        f"tags: [speculative-decoding, {method}, sooner]",
        "---",
        "",
        f"# {base}, tuned to draft for {name}" if method == DISTILL else f"# {KINDS[method]} drafter for {name}",
        "",
        "It guesses tokens for that model alone, and changes only its speed.",
        "",
        "```sh",
        f"sooner serve {'MODEL' if is_local else name}{lora} --draft THIS_DRAFTER",
        "```",
        "",
        f"Measured: {measurement}. Engine: {measurement.engine}.",
        *filter(None, [measurement.setback]),
        "",
        f"Trained with Sooner on {'recorded' if recipe.keep_answers else 'generated'} answers, for {history.step:,} of "
        f"{history.planned_steps:,} planned steps, in {history.seconds / 60:.1f} minutes. These are the weights of "
        f"{kept}, which did best on the held-out prompts. A drafter can reproduce phrases of its training data.",
        *["", "![Loss and held-out acceptance](curves.svg)"] * plotting.can_plot(),
    ]
    write_atomically(recipe.out / "README.md", "".join(f"{line}\n" for line in lines).encode())


def _public_name(model: str) -> tuple[str, bool]:
    """Without this machine's folders, and whether it is a local one."""
    is_local = (path := Path(model).expanduser()).exists()
    return path.resolve().name if is_local else model, is_local


def plot_curves(history: History, method: str, path: Path) -> None:
    with plotting.drawing(path, width=9, height=3.2) as figure:
        losses, acceptance = figure.subplots(1, 2)
        losses.plot(range(1, len(history.losses) + 1), history.losses, color=plotting.MUTED)
        losses.set(xlabel="step", ylabel="training loss")
        acceptance.plot(list(history.acceptance), list(history.acceptance.values()), marker=".", color=plotting.ACCENT)
        score = "agreement" if method == DISTILL else "tokens per step, as a chain"
        acceptance.set(xlabel="step", ylabel=f"held-out {score}")
