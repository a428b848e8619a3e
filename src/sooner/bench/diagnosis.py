"""Tries the usual causes of a learned drafter's poor acceptance."""

import logging
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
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

    def examine(self, name: str, choice: ModelChoice, config: LearnedConfig | None, show: Callable[[str], None]) -> str:
        """The finding. `show` gets a line for each trial as it ends."""
        rates: list[tuple[float, _Trial]] = []
        for trial in self._trials(choice, config):
            if (rate := self._first_guess_rate(choice, trial)) is not None:
                rates.append((rate, trial))
                show(f"{rate:6.0%}  {trial.change}")
                if len(rates) == 1 and rate >= POOR and not (config and config.assumptions):
                    return f"The drafter {name} works well with this model."
        (own_rate, _), (rate, best) = rates[0], max(rates, key=lambda pair: pair[0])
        if rate >= own_rate + CLEAR_GAIN:
            written = ",".join(_spell(*setting) for setting in best.settings.items() if setting[1] is not None)
            example = f" Give it as --draft {shlex.quote(f'{choice.model}:{written}')}." * bool(written)
            return f"The drafter {name} does better {best.change}.{example}"
        if rate >= POOR:
            return f"The drafter {name} works well with this model, and no other setting does clearly better."
        finding = f"The drafter {name} gets {own_rate:.0%} of the next tokens right"
        if config and _is_own(config):
            return f"{finding}. {self._advise_training(config)}"
        tried = ", and no other setting helps" * (len(rates) > 1)
        return (
            f"{finding}{tried}. It may have been made for another model, or for other kinds of text. "
            "Try your own prompts with --input, or make a drafter for them with `sooner train`."
        )

    def _advise_training(self, config: LearnedConfig) -> str:
        made_for = config.settings["speculators_config"]["verifier"]["name_or_path"]
        path = Path(self.model).expanduser()
        if self.model != made_for and not (path.exists() and path.resolve() == Path(made_for).resolve()):
            origin = f"`sooner train` made it for {made_for}. If this is another model, train one for it. Otherwise, "
        else:
            origin = "`sooner train` made it for this model, so its settings are right; "
        return (
            f"{origin}it needs more training or more prompts, or these prompts are unlike those that it learned from. "
            "Its README.md says how long it trained, and --input tries your own prompts."
        )

    def _trials(self, choice: ModelChoice, config: LearnedConfig | None) -> Iterator[_Trial]:
        yield _Trial("as it is", {}, self.uses_template)
        if config and _is_own(config):  # Its files leave no doubt.
            if choice.layers is not None or choice.rope_theta is not None:
                own = {"layers": None, "rope_theta": None}
                yield _Trial("without your settings for layers and rope_theta", own, self.uses_template)
        elif config:
            settings: list[tuple[str, Any]] = [
                ("layers", [layer + shift for layer in config.feature_layers]) for shift in (-1, 1)
            ]
            settings += [("rope_theta", base) for base in ROPE_BASES if base != config.rope_theta]
            for name, value in settings:
                yield _Trial(f"with the setting {_spell(name, value)}", {name: value}, self.uses_template)
        if not self.uses_template and self.has_template:
            yield _Trial("with the model's chat template (drop --raw)", {}, uses_template=True)
        elif not self.uses_template and not (config and _is_own(config)):
            yield _Trial("with a ChatML template (--chat-template)", {}, uses_template=True)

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


def _is_own(config: LearnedConfig) -> bool:
    return "sooner_drafter_format" in config.settings


def _spell(name: str, value: Any) -> str:
    return f"{name}={value}".replace(" ", "")
