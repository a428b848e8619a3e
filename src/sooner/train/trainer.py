"""The training loop: its schedule, its checkpoints, and the choice of the best."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from sooner.errors import ModelError
from sooner.train.batches import plan_epoch
from sooner.train.cache import Entry, list_entries
from sooner.train.history import Checkpoint
from sooner.train.lessons import Lessons, mixed_precision
from sooner.train.recipe import Recipe
from sooner.train.team import Team

WARM_UP_STEPS = 10
DECAY_SHARE = 0.4
"""The rate is constant until this share of the steps is left, so the end can still be moved before then."""
MOST_SECONDS_BETWEEN_SAVES = 120


class Trainer:
    def __init__(
        self, lessons: Lessons, recipe: Recipe, team: Team, training: Sequence[Path], held_out: Sequence[Path]
    ) -> None:
        self._lessons, self._recipe, self._team, self._training = lessons, recipe, team, training
        self._held_out = [entry for shard in held_out for entry in list_entries(shard)]
        self._device = next(iter(lessons.parameters.values())).device
        for parameter in lessons.parameters.values():  # The ranks average them all, even those that a batch misses.
            parameter.grad = torch.zeros_like(parameter)

        self._checkpoint = Checkpoint(recipe.work)
        self.history = history = self._checkpoint.read_history()
        history.planned_steps = max(recipe.most_epochs * sum(1 for _ in self._epoch(0)) // team.size, 1)
        if history.step:
            self._restore()
        else:
            history.steps = history.planned_steps

    def run(
        self, elapsed: Callable[[], float], deadline: float, on_best: Callable[[], None], on_step: Callable[[], None]
    ) -> None:
        """`elapsed` is the job's clock, on which training is to end by `deadline`."""
        history, team = self.history, self._team
        batches = itertools.chain.from_iterable(map(self._epoch, itertools.count()))
        own = itertools.islice(enumerate(batches), history.step * team.size + team.rank, None, team.size)
        if not history.acceptance:
            self._check(on_best)
        first_step, started, saved = history.step, elapsed(), elapsed()
        if team.agree(started < deadline) and (history.step == history.steps or math.isinf(deadline)):
            history.steps = history.planned_steps  # An earlier run may have had less time.
        while history.step < history.steps:
            history.losses.append(self._step(*next(own)))
            history.step += 1
            if math.isfinite(deadline):
                pace = (elapsed() - started) / (history.step - first_step)
                affordable = history.step + max(int((deadline - elapsed()) / pace), 0)
                history.steps = team.agree(min(affordable, history.planned_steps))
            unchecked = history.step - max(history.acceptance)
            is_due = history.step == history.steps or unchecked >= history.steps / self._lessons.checks
            if is_due:
                self._check(on_best)
            if team.leads and (is_due or elapsed() - saved > MOST_SECONDS_BETWEEN_SAVES):
                history.seconds = saved = elapsed()
                state = {"parameters": self._lessons.parameters, "optimiser": self._lessons.optimiser.state()}
                self._checkpoint.save(history, state)
            on_step()

    def _epoch(self, number: int) -> Iterator[list[Entry]]:
        return plan_epoch(self._training, self._recipe.batch_tokens, f"{self._recipe.seed} {number}")

    def _step(self, number: int, entries: Sequence[Entry]) -> float:
        lessons, history = self._lessons, self.history
        parameters, progress = list(lessons.parameters.values()), history.step / history.steps
        gradients = [one.grad.zero_() for one in parameters if one.grad is not None]
        loss = lessons.learn(entries, number, progress)
        self._team.average([*gradients, loss])
        if not torch.nn.utils.clip_grad_norm_(parameters, 1.0).isfinite():
            kept = "the best drafter so far is kept" if history.kept_score else "no drafter was written"
            remedy = f"train again into a new --out with a --learning-rate below {lessons.rate:.2g}"
            raise ModelError(f"training diverged at step {history.step + 1}, and {kept}; {remedy}")
        schedule = min((history.step + 1) / WARM_UP_STEPS, 1, (1 - progress) / DECAY_SHARE)
        with mixed_precision(self._device):
            lessons.optimiser.step(lessons.rate * schedule)
        return float(loss)

    @torch.no_grad()
    def _check(self, on_best: Callable[[], None]) -> None:
        """The loss can go on falling while acceptance does not rise, so the best is chosen by acceptance."""
        history, score = self.history, self._lessons.score(self._held_out) if self._team.leads else 0.0
        history.acceptance[history.step] = score = self._team.agree(score)
        # Where time ends a run within its warm-up, a slightly better score is luck.
        is_barely_begun = history.step < WARM_UP_STEPS and history.steps < history.planned_steps
        if score > max(history.acceptance[0], history.kept_score) and not is_barely_begun:
            if self._team.leads:
                on_best()
            history.kept_step, history.kept_score = history.step, score

    @torch.no_grad()
    def _restore(self) -> None:
        with self._checkpoint.opened(self._device) as state:
            self._lessons.optimiser.restore(state["optimiser"])
            for name, parameter in self._lessons.parameters.items():
                parameter.copy_(state["parameters"][name])
