"""Engines that start on a KV store, answer, and close."""

import random

from sooner import LLM, SamplingParams
from sooner.cache.disk.folder import SUBFOLDER
from support.learned import record_drafts

PARAMS = SamplingParams(temperature=1, seed=1, max_tokens=20, ignore_eos=True, logprobs=3)


def prompt_of(seed, length=200):
    return random.Random(seed).choices(range(256), k=length)


PROMPT, STORED = prompt_of(0), 192


def start(model, store, **options):
    defaults = {"draft": "none", "threads": 1, "kv_cache_gb": 0.01, "max_batch": 4, "chunk_size": 48}
    return LLM(model, kv_store=store, **defaults | options)


def answer(model, store, prompt=PROMPT, params=PARAMS, **options):
    with start(model, store, **options) as llm:
        [reply] = llm.generate(prompt, params)
        llm._engine.scheduler.paging.audit([])
    return reply


def bits(reply):
    return reply.token_ids, list(reply.logprobs)


def entries(store):
    """In the order of their places in the text."""
    return sorted((store / SUBFOLDER).glob("*.kv"), key=place_of)


def place_of(path):
    return int(path.stem.partition("-")[2])


def assert_guesses_alike_after_a_hit(model, store, **options):
    runs = []
    for one in (None, store, store):
        with start(model, one, draft_tokens=24, **options) as llm:
            trees = record_drafts(llm)
            [reply] = llm.generate(PROMPT, PARAMS)
        runs.append((bits(reply), trees))
    assert runs[0] == runs[1] == runs[2]
    assert reply.stats.cached_tokens == STORED
    assert any(trees.values())
