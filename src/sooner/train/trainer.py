"""The training loop: its schedule, its checkpoints, and the choice of the best."""

import itertools
import math
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from sooner.backends.variants import variant_names
from sooner.errors import FileError, ModelError, one_line
from sooner.system.files import replacing
from sooner.train.batches import Batch, count_anchors, load_batch, pack, plan_epoch
from sooner.train.cache import Entry
from sooner.train.objective import count_accepted, loss_of
from sooner.train.optimiser import Optimiser
from sooner.train.recipe import Recipe
from sooner.train.student import Student
from sooner.train.team import Team

NEW_RATE, FINE_TUNING_RATE = 4e-3, 3e-4
WARM_UP_STEPS = 10
DECAY_SHARE = 0.4
"""The rate is constant until this share of the steps is left, so the end can still be moved before then."""
CHECKS = 12
MOST_SECONDS_BETWEEN_SAVES = 120
_BLOCK_PASSES = 2
"""Blocks overlap, so a batch draws only enough anchors to guess each of its tokens this many times."""
_CPU_PART_TOKENS = 128
"""A CPU takes a batch in parts: attention over packed texts is mostly masked, and large logits miss every cache."""


@dataclass
class History:
    step: int = 0
    steps: int = 0
    seconds: float = 0.0
    """Of the whole job, over all its runs."""
    losses: list[float] = field(default_factory=list)
    acceptance: dict[int, float] = field(default_factory=dict)
    """Held-out tokens per step of a greedy chain, by step."""

    @property
    def best_step(self) -> int:
        return max(self.acceptance, key=self.acceptance.__getitem__)


class Trainer:
    def __init__(
        self, student: Student, recipe: Recipe, team: Team, training: Sequence[Path], held_out: Sequence[Path]
    ) -> None:
        self._student, self._recipe, self._team = student, recipe, team
        self._training, self._held_out = training, held_out
        self._device = student.target_ids.device
        self._optimiser = Optimiser(student.parameters)
        self._rate = recipe.learning_rate or (FINE_TUNING_RATE if recipe.init else NEW_RATE)
        self._part_tokens = _CPU_PART_TOKENS if self._device.type == "cpu" else recipe.batch_tokens
        has_bfloat16 = (
            torch.cuda.is_bf16_supported() if self._device.type == "cuda" else "avx512bf16" in variant_names()
        )
        self._mixed_precision = torch.autocast(self._device.type, torch.bfloat16, enabled=has_bfloat16)

        self._checkpoint = recipe.work / "checkpoint.pt"
        self._planned_steps = max(recipe.epochs * sum(1 for _ in self._epoch(0)) // team.size, 1)
        self.history = History(steps=self._planned_steps)
        if self._checkpoint.exists():
            self._restore()

    def run(
        self, elapsed: Callable[[], float], deadline: float, on_best: Callable[[], None], on_step: Callable[[], None]
    ) -> None:
        """`elapsed` is the job's clock, on which training is to end by `deadline`."""
        history, team = self.history, self._team
        first_step, started, saved = history.step, time.perf_counter(), time.perf_counter()
        batches = itertools.chain.from_iterable(map(self._epoch, itertools.count()))
        own = itertools.islice(enumerate(batches), history.step * team.size + team.rank, None, team.size)
        if not history.acceptance:
            self._check(on_best)
        while history.step < history.steps:
            history.losses.append(self._step(*next(own)))
            history.step += 1
            if math.isfinite(deadline):
                pace = (time.perf_counter() - started) / (history.step - first_step)
                affordable = history.step + max(int((deadline - elapsed()) / pace), 0)
                history.steps = team.agree(min(affordable, self._planned_steps))
            is_due = history.step == history.steps or history.step - max(history.acceptance) >= history.steps / CHECKS
            if is_due:
                self._check(on_best)
            if team.leads and (is_due or time.perf_counter() - saved > MOST_SECONDS_BETWEEN_SAVES):
                history.seconds, saved = elapsed(), time.perf_counter()
                self._save()
            on_step()

    def _epoch(self, number: int) -> Iterator[list[Entry]]:
        return plan_epoch(self._training, self._recipe.batch_tokens, f"{self._recipe.seed} {number}")

    def _step(self, number: int, entries: Sequence[Entry]) -> float:
        student, history = self._student, self.history
        parameters, progress = list(student.parameters.values()), history.step / history.steps
        gradients, loss = [torch.zeros_like(one) for one in parameters], torch.zeros((), device=self._device)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        for index, part in enumerate(pack(entries, self._part_tokens)):
            batch = self._load(part, f"{self._recipe.seed} {number} {index}")
            with self._mixed_precision:
                guesses = student.guess(batch, self._depth(number + index))
            share = loss_of(student, batch, guesses, progress) * count_anchors(part) / count_anchors(entries)
            share.backward()
            loss += share.detach()
        self._team.average([*gradients, loss])
        if not torch.nn.utils.clip_grad_norm_(parameters, 1.0).isfinite():
            raise ModelError("training diverged, and the best drafter so far is kept; lower --learning-rate")
        with self._mixed_precision:
            self._optimiser.step(self._rate * min((history.step + 1) / WARM_UP_STEPS, 1, (1 - progress) / DECAY_SHARE))
        return float(loss)

    def _load(self, entries: Sequence[Entry], seed: str) -> Batch:
        anchors = min(count_anchors(entries), 2 * self._recipe.batch_tokens)
        if not self._student.is_eagle:
            anchors = math.ceil(anchors * _BLOCK_PASSES / self._student.config.block_size)
        return load_batch(entries, anchors, seed, self._device)

    def _depth(self, turn: int) -> int:
        """A CPU trains each further level of EAGLE-3 on half as many parts, since the first teaches the most."""
        unroll = self._recipe.unroll
        return min(((turn + 1) & ~turn).bit_length(), unroll) if self._device.type == "cpu" else unroll

    @torch.no_grad()
    def _check(self, on_best: Callable[[], None]) -> None:
        """The loss can go on falling while acceptance does not rise, so the best is chosen by acceptance."""
        accepted = anchors = 0
        for entries in plan_epoch(self._held_out, self._part_tokens, "") if self._team.leads else ():
            batch = self._load(entries, "")
            with self._mixed_precision:
                accepted += count_accepted(self._student, batch, self._student.guess(batch, self._recipe.unroll))
            anchors += len(batch.anchors)
        self.history.acceptance[self.history.step] = self._team.agree(1 + accepted / max(anchors, 1))
        if self._team.leads and self.history.best_step == self.history.step:
            on_best()

    def _save(self) -> None:
        state = {"history": asdict(self.history), "parameters": self._student.parameters}
        with replacing(self._checkpoint) as file:
            try:
                torch.save(state | {"optimiser": self._optimiser.state()}, file)
            except RuntimeError as error:  # PyTorch's writer hides a full disk behind an error of its own.
                raise error.__context__ or error from None

    @torch.no_grad()
    def _restore(self) -> None:
        try:
            state = torch.load(self._checkpoint, map_location=self._device, weights_only=True)
            self.history = History(**state["history"])
            self._optimiser.restore(state["optimiser"])
            for name, parameter in self._student.parameters.items():
                parameter.copy_(state["parameters"][name])
        except (OSError, RuntimeError, EOFError, KeyError, pickle.UnpicklingError) as error:
            raise FileError(
                f"cannot read {self._checkpoint} ({one_line(error)[:100]}); delete it to train afresh"
            ) from None
