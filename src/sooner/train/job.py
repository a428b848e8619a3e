"""A whole training job: answers, cache, drafter, training and the final measurement. Each stage can resume."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch

from sooner import plotting
from sooner.errors import FileError
from sooner.train import blueprint, report
from sooner.train.cache import HELD_OUT, Cache, list_entries, read_texts
from sooner.train.export import Exporter
from sooner.train.plan import Display, Plan, open_trainable
from sooner.train.preparation import fill_cache
from sooner.train.recipe import KINDS, Recipe
from sooner.train.student import Student
from sooner.train.team import Team, joining, local_device
from sooner.train.trainer import History, Trainer

TRAINING_UNTIL = 0.95
"""A share of the time budget."""
MEASURED_PROMPTS, MEASURED_TOKENS = 8, 96


def train(recipe: Recipe, engine: Mapping[str, Any], display: Display) -> report.Measurement | None:
    """`engine` holds the target's options. Under `torchrun`, only the first rank gets a measurement."""
    with ExitStack() as stack:
        plan = Plan(recipe, {**engine, "device": local_device(engine.get("device", "auto"))}, display, stack)
        with joining(plan.device) as team:
            history = _fit(plan, team, fill_cache(plan, team))
    return _conclude(plan, history) if team.leads else None


def _fit(plan: Plan, team: Team, cache: Cache) -> History:
    recipe, held_out = plan.recipe, cache.shards(HELD_OUT)
    shards = [cache.folder / name for name in (recipe.work / "shards.txt").read_text().split()]
    census = blueprint.take_census(read_texts(shards), plan.config.vocab_size, recipe.data)
    if not any(map(list_entries, held_out)):
        raise FileError(f"every held-out answer to {recipe.data} ends at once, so none can be judged; add prompts")
    settings = plan.init_settings or blueprint.new_settings(recipe, plan.method, plan.target, census)
    if plan.init is None and team.leads:
        tensors, ids = blueprint.new_tensors(plan.method, settings, plan.target, census, recipe.seed)
        _exporter(plan, settings, ids).write(recipe.work / "start", tensors, torch.float32)
    team.agree()
    layout = plan.init or open_trainable(str(recipe.work / "start"), plan.source, plan.stack, False)
    if threads := plan.engine.get("threads"):
        torch.set_num_threads(threads)
    student = Student(layout, plan.target, census.feature_scales, plan.device)
    trainer = Trainer(student, recipe, team, shards, held_out)
    history, exporter = trainer.history, _exporter(plan, settings, student.target_ids)
    plan.started -= history.seconds
    coverage = float(census.token_counts[student.target_ids.cpu()].sum() / census.token_counts.sum())
    plan.display.note(
        f"{KINDS[plan.method]}: {sum(one.numel() for one in student.parameters.values()) / 1e6:.1f}M parameters; "
        f"{len(student.target_ids):,} tokens cover {coverage:.1%} of the answers"
        + f"; resuming at step {history.step:,}"
        * (history.step > 0)
    )

    def show() -> None:
        loss, accepted = history.losses[-1], history.acceptance[max(history.acceptance)]
        plan.display.progress(
            f"Training: loss {loss:.2f}, held out {accepted:.2f} tokens/step", history.step, history.steps
        )

    def keep() -> None:
        exporter.write(recipe.out, student.tensors(), torch.bfloat16)

    trainer.run(plan.elapsed, TRAINING_UNTIL * plan.budget, keep, show)
    return history


def _conclude(plan: Plan, history: History) -> report.Measurement:
    recipe, prompts = plan.recipe, [example.prompt for example in plan.corpus.held_out[:MEASURED_PROMPTS]]
    if plotting.can_plot():
        report.plot_curves(history, recipe.out / "curves.svg")
    else:
        plan.display.note(f"The curves are not drawn without matplotlib; {plotting.INSTALL_HINT}")
    plan.display.progress("Measuring", 0, 1)
    count = len(prompts) if plan.budget > 600 else max(int(len(prompts) * plan.budget / 600), 1)
    options = {**plan.engine, "max_batch": 1, "progress": False}
    measurement = report.measure(recipe, options, prompts[:count], min(recipe.max_tokens, MEASURED_TOKENS))
    report.write_card(recipe, plan.method, plan.source, history, measurement)
    return measurement


def _exporter(plan: Plan, settings: Mapping[str, Any], target_ids: torch.Tensor) -> Exporter:
    is_eagle = plan.method == "eagle3"
    depth = plan.recipe.unroll if is_eagle else settings["block_size"] - (not settings["sample_from_anchor"])
    return Exporter(plan.method, settings, plan.feature_layers, target_ids, plan.config, plan.folder, depth)
