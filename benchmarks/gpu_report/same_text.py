"""Part 2: tokens and logprobs against those of plain decoding, one request at a time. Part 4 has the full depth."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache, partial
from typing import Any
from unittest import mock

from gpu_report import shapes, sized
from gpu_report.guessers import Guesser, first_difference
from gpu_report.loading import engine_of, finish, load_engine, random_tokens, submit, with_layers
from gpu_report.results import Case, Result, check
from sooner import Reply, SamplingParams
from sooner.backends.gpu import playback

_MODELS = {name: with_layers(one, 8) for name, one in (shapes.MODELS | {"Qwen3-8B in GGUF": shapes.DENSE_GGUF}).items()}
_PROMPTS, _TOKENS = sized(((1, 60, 250, 700, 2500), 40), ((1, 3), 3))
_DEPTH, _DECOYS, _SMALL_CHUNK = sized((8, 7, 100), (1, 1, 2))
_OPTIONS = {"kv_cache_gb": sized(1.5, 0.01), "max_batch": 8}
_MTP = {"draft": "mtp", "draft_tokens": sized(12, 1)}


def cases() -> list[Case]:
    listed = []
    for name, config in _MODELS.items():
        load = partial(load_engine, config, _OPTIONS)
        own = {
            "batched": (partial(_compare, name), load),
            "under wrong guesses": (partial(_guess, name), load),
            "under wrong guesses, without graphs": (partial(_guess, name, has_graphs=False), load),
            "in small chunks": (partial(_compare, name, chunk_size=_SMALL_CHUNK), load),
        }
        if config["model_type"] == shapes.RECURRENT["model_type"]:
            own["with MTP"] = partial(_compare, name, **_MTP), partial(load_engine, config, _OPTIONS | _MTP)
        listed += [Case(name, title, *jobs) for title, jobs in own.items()]
    rehearsed = ("Qwen3-8B, ", "Qwen3.5-9B, with MTP")
    return sized(listed, [case for case in listed if case.name.startswith(rehearsed)])


def _jobs(name: str) -> tuple[list[list[int]], list[SamplingParams]]:
    """Greedy and sampled."""
    ways = {"top_p": 0.95, "max_tokens": _TOKENS, "logprobs": 3}
    prompts = [random_tokens(_MODELS[name], length, length) for length in _PROMPTS]
    return prompts, [SamplingParams(temperature=seed % 2, seed=seed, **ways) for seed in range(len(prompts))]


@cache
def _alone(name: str) -> list[Reply]:
    with engine_of(_MODELS[name], **_OPTIONS) as engine:
        return [finish(engine, submit(engine, [prompt], [one]))[0] for prompt, one in zip(*_jobs(name), strict=True)]


def _guess(name: str, *, has_graphs: bool = True) -> Iterator[Result]:
    guesser = Guesser(_alone(name), sized(0.8, 1.0), _DEPTH, _DECOYS)
    uncaptured = mock.patch.object(playback, "_capture", lambda launches: partial(playback._run, launches))
    with nullcontext() if has_graphs else uncaptured:
        yield from _compare(name, must_accept=True, draft=[guesser], draft_tokens=_DEPTH * (1 + _DECOYS))


def _compare(name: str, *, must_accept: bool = False, **options: Any) -> Iterator[Result]:
    expected = _alone(name)
    with engine_of(_MODELS[name], **_OPTIONS, **options) as engine:
        replies = finish(engine, submit(engine, *_jobs(name)))
    drafted, accepted = (
        sum(getattr(one.stats, kind) for one in replies) for kind in ("drafted_tokens", "accepted_tokens")
    )
    fault = first_difference(replies, expected)
    if ("draft" in options and drafted == accepted) or (must_accept and not accepted):
        fault = fault or "the guesses put nothing to the test"
    guesses = f"; {accepted} of {drafted} guesses passed" * bool(drafted)
    same = f"the same {_TOKENS * len(replies)} tokens and logprobs as alone"
    yield check(not fault, (fault or same) + guesses, drafted=drafted, accepted=accepted)
