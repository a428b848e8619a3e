"""What a training run came to: what held it back, and what to do about that."""

import math
from dataclasses import dataclass

from sooner.train.history import History
from sooner.train.preparation import ANSWERS_UNTIL
from sooner.train.recipe import DISTILL, Recipe
from sooner.train.report import PAYS_FROM, Measurement

GOOD_TOKENS_PER_STEP = 2.0
"""A drafter that reaches this and still does not pay is held back by its cost, and not by its guesses."""
FEW_STEPS = 100
EARLY = 0.6
"""Weights that did best within this share of the steps have since been learning the answers by heart."""


@dataclass(frozen=True)
class Outcome:
    recipe: Recipe
    history: History
    answers: int
    planned_answers: int
    is_disk_full: bool
    measurement: Measurement | None
    """None if no trained weights were written."""

    @property
    def is_cut_short(self) -> bool:
        return self.history.step < self.history.planned_steps or self.answers < self.planned_answers

    @property
    def is_recommended(self) -> bool:
        return bool(self.measurement and not self.measurement.setback and self.measurement.speedup >= PAYS_FROM)

    @property
    def failure(self) -> str:
        """Why there is no drafter, as an error."""
        unwritten = f"so no drafter was written to {self.recipe.out}"
        if self.is_cut_short:
            return f"{self._shortfall}, {unwritten}; {self._way_on}"
        steps = _count_steps(self.history.step)
        if self.recipe.init:
            cause = f"{steps} did not make {self.recipe.init} guess better on the held-out prompts"
            return f"{cause}, {unwritten}; use that as it is, or {_again('more prompts or a lower --learning-rate')}"
        change = "more prompts" if self.history.step < FEW_STEPS else "a lower --learning-rate"
        return f"after {steps}, the guesses were no better than before the first, {unwritten}; {_again(change)}"

    def advice(self) -> list[str]:
        """Sentences on a drafter that was written."""
        assert self.measurement
        lines = [] if self.is_recommended else [self.measurement.setback or "This drafter does not pay here."]
        if self.is_cut_short:
            lines.append(f"{_capital(self._shortfall)}. For a better drafter, {self._way_on}.")
        elif not self.is_recommended:
            lines.append(self._remedy(self.measurement))
        return lines

    @property
    def _shortfall(self) -> str:
        history, answers = self.history, f"{self.answers:,} of {self.planned_answers:,} answers"
        steps = [f"{history.step:,} of {_count_steps(history.planned_steps)}"] * (history.step < history.planned_steps)
        if self._lacks_disk:
            return " and ".join(
                [f"disk space ran low after {answers}", *(f"time ran out after {one}" for one in steps)]
            )
        return f"time ran out after {' and '.join([answers] * (self.answers < self.planned_answers) + steps)}"

    @property
    def _way_on(self) -> str:
        least = ""
        if self.answers < self.planned_answers:  # The time so far counts against the answers' share.
            least = f" to {math.ceil(2 * self.history.seconds / 60 / ANSWERS_UNTIL)} or more"
        change = f"raise --minutes{least}, or leave it out, and run the command again"
        return "free some disk space, " * self._lacks_disk + change

    @property
    def _lacks_disk(self) -> bool:
        return self.is_disk_full and self.answers < self.planned_answers

    def _remedy(self, measurement: Measurement) -> str:
        if measurement.tokens_per_step >= GOOD_TOKENS_PER_STEP and not measurement.setback:
            return (
                "Its guesses are good, but on this machine, making and checking them takes as long as they save. "
                "So short a measurement is noisy, and `sooner bench` makes a longer one."
            )
        if self.history.kept_step <= EARLY * self.history.step:
            return f"It stopped improving early, so more --epochs would not help. {_capital(_again('more prompts'))}."
        change = "more prompts" if self.recipe.method == DISTILL else "more prompts, or else more --epochs"
        return f"It was still improving near the end. {_capital(_again(change))}."


def _again(change: str) -> str:
    """A run's folder insists on the settings that it began with."""
    return f"train again into a new --out with {change}"


def _count_steps(count: int) -> str:
    return f"{count:,} training step{'s' * (count != 1)}"


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]
