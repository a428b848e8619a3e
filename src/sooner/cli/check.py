"""`sooner check`: is the text the same on this machine, and do the drafters work?"""

import itertools
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sooner.checks import check_integer
from sooner.cli import check_report, terminal
from sooner.cli.flags import EngineFlags
from sooner.cli.model import open_engine
from sooner.data import read_records
from sooner.data.framing import Framing
from sooner.errors import FileError
from sooner.replies import tokens_per_step
from sooner.sampling.params import SamplingParams

if TYPE_CHECKING:
    from sooner.bench.check import Acceptance
    from sooner.engine.engine import Engine
    from sooner.loading.assembly import Assembly
    from sooner.models.learned.config import LearnedConfig
    from sooner.speculation.draft_choices import ModelChoice

PROMPTS = (
    "Explain in a few sentences why the sky is blue.",
    "Write a Python function that tells whether a number is prime.",
    "Fix the spelling, and repeat the whole text: The libary opens at nine, and it stays open untill six.",
    "A train covers 150 km in 2 hours. How far does it go in 5 hours? Work it out step by step.",
)
MAX_PROMPTS = 32
DRAFT_TOKENS = 8
"""Fixed, so that every drafter runs in every step, whether or not it pays."""


def check(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder, a GGUF file, or a Hub or Ollama name.")],
    *,
    input_file: Annotated[
        str | None, typer.Option("--input", metavar="FILE", help=f"Use the first {MAX_PROMPTS} prompts of this file.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(metavar="N", help="The length of each answer.")] = 48,
    raw: Annotated[bool, typer.Option("--raw", help="Leave the chat template out.")] = False,
    engine: EngineFlags,
) -> None:
    """Check that speculation leaves the text as it is, and report which guesses pass.

    The exit status is 1 if any text differs. For a learned drafter that does poorly, the usual causes are tried.
    """
    check_integer("max_tokens", max_tokens, 3)
    prompts = PROMPTS if input_file is None else _read_prompts(input_file)
    engine.setdefault("draft_tokens", DRAFT_TOKENS)
    engine.pop("draft_store", None)  # These answers are not worth keeping, and each run starts cold anyway.
    engine.pop("kv_store", None)  # What is compared must have been computed.
    engine.pop("kv_store_gb", None)
    with _without_pointers_here(), open_engine(model, engine) as assembly:
        has_template, names = assembly.engine.tokenizer.has_chat_template, assembly.engine.speculator.ensemble.names
        is_same, acceptance = _compare(assembly.engine, prompts, has_template and not raw, max_tokens)
        terminal.write(check_report.acceptance_table(names, acceptance))
        learned = _learned_drafters(assembly)
        _show_fingerprint(assembly)
        keeps_text, is_batch_invariant = assembly.engine.verifier.keeps_text, assembly.is_batch_invariant
    del assembly  # The diagnosis loads the model again, and needs its memory.
    from sooner.bench.diagnosis import Diagnosis

    findings = [
        check_report.judge_text(
            is_same=is_same,
            has_guessed=bool(acceptance.offered),
            keeps_text=keeps_text,
            is_batch_invariant=is_batch_invariant,
        )
    ]
    findings += [check_report.judge_guesses(names, acceptance)] if acceptance.offered else []
    diagnosis = Diagnosis(model, engine, prompts, max_tokens, has_template, has_template and not raw)
    for name, choice, config in learned:
        terminal.write(f"\nFirst guesses of {name} that pass, alone and greedy:\n")
        findings.append(diagnosis.examine(name, choice, config, lambda line: terminal.write(f"{line}\n")))
    terminal.write("\nConclusion: " + "".join(f"{finding}\n" for finding in findings))
    if not is_same:
        raise typer.Exit(1)


@contextmanager
def _without_pointers_here() -> Iterator[None]:
    """Some warnings end by sending their reader to this command."""

    def shorten(record: logging.LogRecord) -> bool:
        record.msg = str(record.msg).partition("; `sooner check`")[0]
        return True

    logger = logging.getLogger("sooner")
    logger.addFilter(shorten)
    try:
        yield
    finally:
        logger.removeFilter(shorten)


def _read_prompts(path: str) -> list[Any]:
    records = list(itertools.islice(read_records(path), MAX_PROMPTS))
    if error := next((record.error for record in records if record.error), None):
        raise FileError(error)
    return [record.messages or record.prompt for record in records]


def _compare(
    engine: "Engine", prompts: Sequence[Any], uses_template: bool, max_tokens: int
) -> tuple[bool, "Acceptance"]:
    from sooner.bench.check import Acceptance, first_difference, run_jobs
    from sooner.text.encoding import encode_prompt

    tokens = [encode_prompt(engine.tokenizer, Framing(uses_template).frame(prompt)) for prompt in prompts]
    is_same, acceptance = True, Acceptance()
    for label, temperature in (("greedy", 0.0), ("sampled", 0.8)):
        params = SamplingParams(temperature=temperature, seed=1, max_tokens=max_tokens, logprobs=2)
        plain = run_jobs(
            engine, [(one, replace(params, speculate=False)) for one in tokens], Acceptance(), together=False
        )
        for manner, together in (("alone", False), ("batched", True)):
            replies = run_jobs(
                engine, [(one, params) for one in tokens], Acceptance() if together else acceptance, together=together
            )
            differences = [
                f"prompt {number}: {where}"
                for number, where in enumerate(map(first_difference, plain, replies), 1)
                if where
            ]
            same_scores = all(ours.logprobs == theirs.logprobs for ours, theirs in zip(plain, replies, strict=True))
            verdict = "same text and logprobs" if same_scores else "same text, but the logprobs are rounded otherwise"
            verdict = f"THE TEXT DIFFERS ({'; '.join(differences)})" if differences else verdict
            per_step = tokens_per_step([reply.stats for reply in replies])
            terminal.write(f"{label}, {manner}: {verdict}; {per_step:.2f} tokens/step\n")
            is_same &= not differences
    return is_same, acceptance


def _show_fingerprint(assembly: "Assembly") -> None:
    from sooner.bench.check import fingerprint

    scope = (
        "Every CPU gives this one, with the same model, options and release of Sooner."
        if assembly.is_same_on_every_cpu
        else "Another machine may give another. With --device cpu --weights int8, a native model's is the same on all."
    )
    terminal.write(f"\nFingerprint: {fingerprint(assembly.engine)}\n{scope}\n")


def _learned_drafters(assembly: "Assembly") -> list[tuple[str, "ModelChoice", "LearnedConfig | None"]]:
    """An assistant has no settings to get wrong."""
    from sooner.drafters.neural.assistant_drafter import AssistantDrafter
    from sooner.drafters.neural.learned_drafter import LearnedDrafter
    from sooner.models.learned.network import Network

    configs: list[tuple[str, LearnedConfig | None]] = []
    for drafter in assembly.engine.speculator.ensemble.drafters:
        if isinstance(drafter, AssistantDrafter):
            configs.append((drafter.name, None))
        elif isinstance(drafter, LearnedDrafter) and isinstance(drafter.network, Network):
            configs.append((drafter.name, drafter.network.config))
    return [(name, choice, config) for (name, config), choice in zip(configs, assembly.learned, strict=True)]
