"""Part 4: whole engines at full depth. Random weights write noise, so a drafter is right at a rate that is set."""

import statistics
import time
from collections.abc import Iterator
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from gpu_report import shapes, sized
from gpu_report.guessers import Guesser, first_difference
from gpu_report.loading import DEVICE, engine_of, finish, fitted, load_engine, random_tokens, submit, unload
from gpu_report.results import Case, Result, check, measure
from gpu_report.shapes import Config
from sooner import Reply, SamplingParams
from sooner.engine.engine import Engine

RATE, DEPTH = sized((0.7, 4), (1.0, 1))
"""Each guess passes at this rate, if those before it did."""
_BATCHES, _PROMPT, _TOKENS = sized(((1, 64), 128, 128), ((2,), 2, 3))
_TRANSFORMERS_TOKENS = sized(16, 3)
_OPTIONS = {"max_model_len": 4 * (_PROMPT + _TOKENS), "max_batch": max(_BATCHES)}
_MTP = {"draft": ["none", "mtp:tree=false,sample=false"], "draft_tokens": DEPTH}
_MTP |= {"verifier": f"synthetic:rates={[round(RATE**depth, 4) for depth in range(1, DEPTH + 1)]}".replace(" ", "")}


class _Run(NamedTuple):
    speed: float
    """Tokens per second, while all requests decode."""
    tokens_per_step: float
    replies: list[Reply]


def cases() -> list[Case]:
    ours, theirs = [], []
    for name, config in shapes.MODELS.items():
        load = partial(load_engine, fitted(config), _OPTIONS)
        ours.append(Case(name, "plain", partial(_report_plain, name), load))
        if sized(True, config is shapes.DENSE):
            ours.append(Case(name, f"guesses that pass at {RATE}", partial(_guess, name), load))
            ours.append(Case(name, "draft=auto on noise", partial(_draft, name, {"draft": "auto"}), load))
        if config is shapes.RECURRENT:
            load = partial(load_engine, fitted(config), _OPTIONS | _MTP)
            ours.append(Case(name, f"MTP, passed at {RATE}", partial(_draft, name, _MTP), load))
        theirs.append(Case(name, "transformers", partial(_race_transformers, name)))
    return ours + theirs


def _config(name: str) -> Config:
    return fitted(shapes.MODELS[name])


def _decode(engine: Engine, config: Config, count: int) -> _Run:
    """The first round lets the planner learn what a step costs."""
    count = min(count, engine.max_batch)
    prompts = [random_tokens(config, _PROMPT, seed) for seed in range(count)]
    for length in sized((_TOKENS // 4, _TOKENS), (_TOKENS,)):
        params = [SamplingParams(temperature=1, seed=seed, max_tokens=length) for seed in range(count)]
        requests = submit(engine, prompts, params)
        while any(len(request.tokens) == _PROMPT and not request.reply for request in requests):
            engine.step()
        started, tokens, steps = time.perf_counter(), 0, 0
        before = sum(len(request.tokens) for request in requests)
        while not steps or not any(request.reply for request in requests):
            engine.step()
            steps += 1
        seconds, tokens = time.perf_counter() - started, sum(len(request.tokens) for request in requests) - before
        replies = finish(engine, requests)
    return _Run(tokens / seconds, tokens / steps / count, replies)


def _runs(name: str, **options: Any) -> list[_Run]:
    with engine_of(config := _config(name), **_OPTIONS, **options) as engine:
        return [_decode(engine, config, count) for count in _BATCHES]


_plain = cache(_runs)


def _requests(run: _Run) -> str:
    return f"{len(run.replies)} at once"


def _report_plain(name: str) -> Iterator[Result]:
    for run in _plain(name):
        step = f"{1000 * len(run.replies) / run.speed:.2f} ms a step"
        yield measure(f"{_requests(run)}: {run.speed:.0f} tokens/s, {step}", requests=len(run.replies), speed=run.speed)


def _guess(name: str) -> Iterator[Result]:
    """They cost nothing, and the planner chooses how many to verify."""
    guesser = Guesser(_plain(name)[-1].replies, RATE, DEPTH)
    return _draft(name, {"draft": [guesser]})


def _draft(name: str, options: dict[str, Any]) -> Iterator[Result]:
    for plain, run in zip(_plain(name), _runs(name, **options), strict=True):
        speedup, count = run.speed / plain.speed, min(len(run.replies), len(plain.replies))
        text = f"{run.speed:.0f} tokens/s, {speedup:.2f}x plain, at {run.tokens_per_step:.2f} tokens a step"
        yield measure(f"{_requests(run)}: {text}", requests=len(run.replies), speed=run.speed, speedup=speedup)
        if "verifier" not in options:
            fault = first_difference(run.replies[:count], plain.replies[:count])
            yield check(not fault, f"{_requests(run)}: {fault or 'the text of plain decoding'}")


def _race_transformers(name: str) -> Iterator[Result]:
    import transformers

    plain, config, times = _plain(name), _config(name), []

    def note_time(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())  # It has waited for the device in every step.
        return scores

    unload()
    with DEVICE:
        settings = transformers.AutoConfig.for_model(**config, eos_token_id=None, pad_token_id=None, bos_token_id=None)
        model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).eval()
    for ours in plain:
        prompts = torch.tensor([reply.prompt_token_ids for reply in ours.replies], device=DEVICE)
        times.clear()
        sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": _TRANSFORMERS_TOKENS}
        model.generate(prompts, attention_mask=torch.ones_like(prompts), logits_processor=[note_time], **sampling)
        speed = len(prompts) / statistics.median(later - earlier for earlier, later in pairwise(times))
        text = f"{_requests(ours)}: {speed:.0f} tokens/s, so plain decoding is {ours.speed / speed:.2f}x"
        yield measure(text, requests=len(prompts), speed=speed, speedup=ours.speed / speed)
