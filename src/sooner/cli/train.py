"""`sooner train`: a drafter for the user's own model."""

import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypedDict

import typer

from sooner.cli import interrupts, terminal
from sooner.cli.flags import EngineFlags, option
from sooner.data import read_records
from sooner.errors import ModelError, OptionError
from sooner.options import Options
from sooner.parallel import torchrun
from sooner.train.recipe import DISTILL_EPOCHS, EPOCHS, Recipe

if TYPE_CHECKING:
    from rich.progress import Progress

_TARGET_OPTIONS = (
    "weights",
    "lora",
    "device",
    "backend",
    "threads",
    "max_batch",
    "kv_cache_gb",
    "tokenizer",
    "progress",
)
_LINE_SECONDS = 60


class RecipeFlags(TypedDict, total=False):
    method: Annotated[str, option("NAME", "eagle3 (the default), dflash, dspark, or distill for a draft model.")]
    init: Annotated[str, option("DRAFTER", "The drafter or draft model to fine-tune. It keeps its shape.")]
    minutes: Annotated[float, option("N", "A time limit for the whole job. Raise it later to go on.")]
    samples: Annotated[int, option("N", "Answers that the model writes to each prompt. Default: 1.")]
    temperature: Annotated[float, option("T", f"For those answers. Default: {Recipe.temperature}.")]
    max_tokens: Annotated[int, option("N", f"The longest of them. Default: {Recipe.max_tokens}.")]
    max_length: Annotated[int, option("N", f"Prompt plus answer. Default: {Recipe.max_length}.")]
    keep_answers: Annotated[
        bool, typer.Option("--keep-answers", help="Learn from the file's answers, where it has them.")
    ]
    raw: Annotated[bool, typer.Option("--raw", help="Continue texts as they are, without the chat template.")]
    layers: Annotated[int, option("N", "The drafter's layers.")]
    block_size: Annotated[int, option("N", "For dflash and dspark. Default: 8.")]
    vocab_size: Annotated[int, option("N", "The most frequent tokens, which are all that it can guess.")]
    feature_layers: Annotated[list[int], option("I", "The model's hidden states to read. Repeatable.")]
    epochs: Annotated[int, option("N", f"The most passes over the data. Default: {EPOCHS}; distill: {DISTILL_EPOCHS}.")]
    batch_tokens: Annotated[int, option("N", f"Answer tokens per step and rank. Default: {Recipe.batch_tokens}.")]
    learning_rate: Annotated[float, option("X", "Default: 0.004; with --init 0.0003; distill: by its weights.")]
    unroll: Annotated[int, option("N", f"Tokens ahead that eagle3 is trained on. Default: {Recipe.unroll}.")]


def train(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder, a GGUF file, or a Hub or Ollama name.")],
    *,
    data: Annotated[str, option("FILE", "Prompts or conversations, as JSON Lines, JSON, CSV or text.")],
    out: Annotated[str, option("DIR", "The drafter's folder. Work in progress lies in DIR.work.")],
    cache: Annotated[str | None, option("DIR", "Keep the model's features here, to share them between runs.")] = None,
    recipe: RecipeFlags,
    engine: EngineFlags,
) -> None:
    """Train a drafter for a model. The same command resumes a run that was stopped."""
    options = dict(engine)
    folders = {
        name: Path(path).expanduser().resolve() for name, path in (("out", out), ("cache", cache)) if path is not None
    }
    asked = Recipe(model=model, data=data, **folders, **recipe, seed=options.pop("seed", 0))  # type: ignore[arg-type]
    if unused := [name for name in options if name not in _TARGET_OPTIONS]:
        raise OptionError(f"--{unused[0].replace('_', '-')} has no part in training; drop it")
    Options.from_keywords(options)
    next(read_records(data))  # A missing file need not wait for torch.
    interrupts.import_torch()
    from sooner.train import job

    leads = torchrun.rank() == 0
    with terminal.progress_bar(leads and engine.get("progress", True)) as bar:
        outcome = job.train(asked, {**options, "progress": False}, _Display(bar, leads))
    if outcome is None:
        return
    if outcome.measurement is None:
        raise ModelError(outcome.failure)
    terminal.write("".join(f"{line}\n" for line in (outcome.measurement, *outcome.advice())))
    if outcome.is_recommended:
        lora = ["--lora", engine["lora"]] if "lora" in engine else []
        terminal.write(f"Use it with: sooner serve {shlex.join([model, *lora, '--draft', out])}\n")
    need = "is needed to go on with this run" if outcome.is_cut_short else "is no longer needed, and can be deleted"
    terminal.note(f"{asked.work} {need}.")


class _Display:
    """A bar on a terminal, and a line a minute in a log."""

    def __init__(self, bar: "Progress", leads: bool) -> None:
        self._bar, self._leads = bar, leads
        self._task, self._stage = bar.add_task("Reading the data", total=None), ""
        self._last_line = time.monotonic()

    def note(self, line: str) -> None:
        if self._leads:
            terminal.note(line)

    def progress(self, label: str, done: float, total: float) -> None:
        if (stage := label.partition(":")[0]) != self._stage:
            self._stage = stage
            self._bar.reset(self._task, completed=int(done))
        self._bar.update(self._task, description=label, completed=done, total=total)
        if self._bar.disable and time.monotonic() - self._last_line > _LINE_SECONDS:
            self._last_line = time.monotonic()
            self.note(f"{label} ({done:,.0f} of {total:,.0f})")
