"""Tries the usual causes of a learned drafter's poor acceptance."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from sooner.bench.check import Acceptance, run_jobs
from sooner.errors import ModelError
from sooner.llm import LLM
from sooner.loading.draft_choices import ModelChoice
from sooner.models.learned.config import LearnedConfig
from sooner.sampling.params import SamplingParams
from sooner.text.tokenizer import Tokenizer

POOR = 0.6
"""The share of first guesses that pass. Neighbouring layers are alike, so even wrong ids can reach a half."""
CLEAR_GAIN = 0.08
ROPE_BASES = (10_000, 500_000, 1_000_000)
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


class Trial(NamedTuple):
    change: str
    """What to do, in the user's terms."""
    settings: Mapping[str, Any] = {}
    """Of the drafter."""
    uses_template: bool = False


def trials(config: LearnedConfig, *, has_template: bool, used_template: bool) -> Iterator[Trial]:
    """The first changes nothing."""
    yield Trial("as it is", uses_template=used_template)
    for shift in (-1, 1):
        layers = [layer + shift for layer in config.feature_layers]
        yield Trial(f"with the setting layers=[{','.join(map(str, layers))}]", {"layers": layers}, used_template)
    for base in ROPE_BASES:
        if base != config.rope_theta:
            yield Trial(f"with the setting rope_theta={base}", {"rope_theta": base}, used_template)
    if not used_template:
        change = "with the model's chat template" if has_template else "with a ChatML template (--chat-template)"
        yield Trial(change, uses_template=True)


def first_guess_rate(
    model: str, options: Mapping[str, Any], choice: ModelChoice, trial: Trial, prompts: Sequence[Any], max_tokens: int
) -> float | None:
    """Of the drafter alone, decoding greedily. None if the trial's settings do not fit the model."""
    alone = {
        "draft": ["none", replace(choice, **trial.settings)],
        "draft_tokens": 1,
        "verifier": "match",
        "draft_store": None,
    }
    try:
        llm = LLM(model, **{**options, **alone, "progress": False})
    except ModelError:
        return None
    with llm:
        tokenizer = llm.tokenizer if llm.tokenizer.has_chat_template else llm.tokenizer.with_template(CHATML)
        params, acceptance = SamplingParams(temperature=0, max_tokens=max_tokens), Acceptance()
        run_jobs(
            llm,
            [(encode_prompt(tokenizer, prompt, trial.uses_template), params) for prompt in prompts],
            acceptance,
            together=True,
        )
        return acceptance.rate(llm._engine.speculator.hybrid.names[0])


def encode_prompt(tokenizer: Tokenizer, prompt: Any, uses_template: bool) -> list[int]:
    """Text, token ids or messages."""
    if isinstance(prompt, str):
        return (
            tokenizer.encode_chat([{"role": "user", "content": prompt}]) if uses_template else tokenizer.encode(prompt)
        )
    return tokenizer.encode_chat(prompt) if isinstance(prompt[0], Mapping) else list(prompt)
