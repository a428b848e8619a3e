"""Tries the usual causes of a learned drafter's poor acceptance."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from sooner.bench.check import Acceptance, run_jobs
from sooner.data.framing import Framing
from sooner.errors import ModelError
from sooner.loading.assembly import assemble
from sooner.models.learned.config import LearnedConfig
from sooner.options import Options
from sooner.sampling.params import SamplingParams
from sooner.speculation.draft_choices import ModelChoice
from sooner.text.encoding import encode_prompt

POOR = 0.6
"""The share of first guesses that pass. Neighbouring layers are alike, so even wrong ids can reach a half."""
CLEAR_GAIN = 0.08
ROPE_BASES = (10_000, 500_000, 1_000_000)
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


class _Trial(NamedTuple):
    change: str
    """What to do, in the user's terms."""
    settings: Mapping[str, Any]
    """Of the drafter."""
    uses_template: bool


@dataclass(frozen=True)
class Diagnosis:
    """Each trial loads the model again, with one drafter alone, and decodes greedily."""

    model: str
    options: Mapping[str, Any]
    prompts: Sequence[Any]
    max_tokens: int
    has_template: bool
    uses_template: bool

    def report(self, choice: ModelChoice, config: LearnedConfig | None) -> Iterator[str]:
        """A line for each trial as it ends, then the conclusion."""
        rates: dict[str, float] = {}
        for trial in self._trials(config):
            if (rate := self._first_guess_rate(choice, trial)) is not None:
                rates[trial.change] = rate
                yield f"{rate:6.0%}  {trial.change}"
                if len(rates) == 1 and rate >= POOR and not (config and config.assumptions):
                    return
        best = max(rates, key=rates.__getitem__)
        if rates[best] >= next(iter(rates.values())) + CLEAR_GAIN:
            yield f"It does better {best}."
        elif rates[best] >= POOR:
            yield "No alternative does clearly better."
        else:
            yield "None of the usual causes explains that. Was it trained for this very model, and on such text?"

    def _trials(self, config: LearnedConfig | None) -> Iterator[_Trial]:
        yield _Trial("as it is", {}, self.uses_template)
        if config:
            for shift in (-1, 1):
                layers = [layer + shift for layer in config.feature_layers]
                listed = ",".join(map(str, layers))
                yield _Trial(f"with the setting layers=[{listed}]", {"layers": layers}, self.uses_template)
            for base in ROPE_BASES:
                if base != config.rope_theta:
                    yield _Trial(f"with the setting rope_theta={base}", {"rope_theta": base}, self.uses_template)
        if not self.uses_template:
            template = "the model's chat template" if self.has_template else "a ChatML template (--chat-template)"
            yield _Trial(f"with {template}", {}, uses_template=True)

    def _first_guess_rate(self, choice: ModelChoice, trial: _Trial) -> float | None:
        """None if the trial's settings do not fit the model."""
        alone = {"draft": ["none", replace(choice, **trial.settings)], "draft_tokens": 1, "verifier": "match"}
        logging.disable(logging.WARNING)  # Each load would repeat them.
        try:
            assembly = assemble(self.model, Options.from_keywords({**self.options, **alone, "progress": False}))
        except ModelError:
            if not trial.settings:
                raise
            return None
        finally:
            logging.disable(logging.NOTSET)
        with closing(assembly):
            engine = assembly.engine
            tokenizer = engine.tokenizer if self.has_template else engine.tokenizer.with_template(CHATML)
            params, acceptance = SamplingParams(temperature=0, max_tokens=self.max_tokens), Acceptance()
            jobs = [
                (encode_prompt(tokenizer, Framing(trial.uses_template).frame(prompt)), params)
                for prompt in self.prompts
            ]
            run_jobs(engine, jobs, acceptance, together=True)
            return acceptance.rate(engine.speculator.ensemble.names[0])
