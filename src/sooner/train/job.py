"""A whole training job: answers, cache, drafter, training and the final measurement. Each stage can resume."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch

from sooner import plotting
from sooner.errors import FileError
from sooner.models.devices import limit_pytorch
from sooner.train import blueprint, report
from sooner.train.cache import HELD_OUT, Cache, list_entries, read_texts
from sooner.train.distillation import Distillation
from sooner.train.export import Exporter
from sooner.train.history import History
from sooner.train.lessons import FeatureLessons, Lessons
from sooner.train.outcome import Outcome
from sooner.train.plan import Display, Plan, open_trainable
from sooner.train.preparation import count_answers, fill_cache, is_disk_full, listed_shards
from sooner.train.recipe import KINDS, Recipe
from sooner.train.student import Student
from sooner.train.team import Team, joining, local_device
from sooner.train.trainer import Trainer
from sooner.train.tunable_model import TunableModel

TRAINING_UNTIL = 0.95
"""A share of the time budget."""
MEASURED_PROMPTS, MEASURED_TOKENS = 8, 96


def train(recipe: Recipe, engine: Mapping[str, Any], display: Display) -> Outcome | None:
    """`engine` holds the target's options. Under `torchrun`, only the first rank gets an outcome."""
    with ExitStack() as stack:
        plan = Plan(recipe, {**engine, "device": local_device(engine.get("device", "auto"))}, display, stack)
        with joining(plan.device) as team:
            history = _fit(plan, team, fill_cache(plan, team))
    if plan.draft_model:  # The engines that measure it need the memory.
        plan.draft_model.module.to("meta")
    if not team.leads:
        return None
    measurement = _measure(plan, history) if history.kept_score else None
    answers = count_answers(plan), plan.corpus.training_count
    return Outcome(recipe, history, *answers, is_disk_full(recipe.cache_folder), measurement)


class _Course(NamedTuple):
    lessons: Lessons
    keep: Callable[[], None]
    """Writes the drafter as it is now."""
    summary: str
    score_format: str


def _fit(plan: Plan, team: Team, cache: Cache) -> History:
    recipe, held_out = plan.recipe, cache.shards(HELD_OUT)
    shards = listed_shards(recipe)
    if not any(map(list_entries, shards)):
        raise FileError(f"{recipe.data} has nothing to learn from, since every answer ends at once; check its prompts")
    if not any(map(list_entries, held_out)):
        raise FileError(f"every held-out answer to {recipe.data} ends at once, so none can be judged; add prompts")
    limit_pytorch(plan.engine.get("threads"))
    course = _distil(plan, plan.draft_model) if plan.draft_model else _teach_features(plan, team, shards)
    trainer = Trainer(course.lessons, recipe, team, shards, held_out)
    history, size = trainer.history, sum(one.numel() for one in course.lessons.parameters.values())
    resuming = f"; resuming at step {history.step:,}" * (history.step > 0)
    plan.display.note(f"{course.summary}; {size / 1e6:.1f}M parameters to train{resuming}")

    def show() -> None:
        score = course.score_format.format(history.acceptance[max(history.acceptance)])
        plan.display.progress(f"Training: loss {history.losses[-1]:.2f}, held out {score}", history.step, history.steps)

    trainer.run(plan.elapsed, TRAINING_UNTIL * plan.budget, course.keep, show)
    return history


def _distil(plan: Plan, draft: TunableModel) -> _Course:
    lessons = Distillation(draft, plan.recipe, plan.config.vocab_size, plan.device)
    summary = f"{draft.name}: learning rate {lessons.rate:.2g}"
    return _Course(lessons, lambda: draft.write(plan.recipe.out), summary, "{:.1%} agreement")


def _teach_features(plan: Plan, team: Team, shards: Sequence[Path]) -> _Course:
    recipe, census = plan.recipe, blueprint.take_census(read_texts(shards), plan.config.vocab_size)
    settings = plan.init_settings or blueprint.new_settings(recipe, plan.method, plan.target, census)
    if plan.init is None and team.leads:
        tensors, ids = blueprint.new_tensors(plan.method, settings, plan.target, census, recipe.seed)
        _exporter(plan, settings, ids).write(recipe.work / "start", tensors, torch.float32)
    team.agree()
    layout = plan.init or open_trainable(str(recipe.work / "start"), plan.source, plan.stack, False)
    student = Student(layout, plan.target, census.feature_scales, plan.device)
    exporter = _exporter(plan, settings, student.target_ids)
    coverage = float(census.token_counts[student.target_ids.cpu()].sum() / census.token_counts.sum())
    return _Course(
        FeatureLessons(student, recipe, census.token_counts),
        lambda: exporter.write(recipe.out, student.tensors(), torch.bfloat16),
        f"{KINDS[plan.method]}: {len(student.target_ids):,} tokens cover {coverage:.1%} of the answers",
        "{:.2f} tokens/step",
    )


def _measure(plan: Plan, history: History) -> report.Measurement:
    recipe, prompts = plan.recipe, [example.prompt for example in plan.corpus.held_out[:MEASURED_PROMPTS]]
    if plotting.can_plot():
        report.plot_curves(history, plan.method, recipe.out / "curves.svg")
    else:
        plan.display.note(f"The curves are not drawn without matplotlib; {plotting.INSTALL_HINT}")
    plan.display.progress("Measuring", 0, 1)
    count = len(prompts) if plan.budget > 600 else max(int(len(prompts) * plan.budget / 600), 1)
    options = {**plan.engine, "max_batch": 1, "progress": False}
    measurement = report.measure(recipe, history, options, prompts[:count], min(recipe.max_tokens, MEASURED_TOKENS))
    report.write_card(recipe, plan.method, plan.source, history, measurement)
    return measurement


def _exporter(plan: Plan, settings: Mapping[str, Any], target_ids: torch.Tensor) -> Exporter:
    is_eagle = plan.method == "eagle3"
    depth = plan.recipe.unroll if is_eagle else settings["block_size"] - (not settings["sample_from_anchor"])
    return Exporter(plan.method, settings, plan.feature_layers, target_ids, plan.config, plan.folder, depth)
