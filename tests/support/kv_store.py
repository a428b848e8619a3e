"""Engines that start on a KV store, answer, and close."""

import random

from sooner import LLM, SamplingParams
from sooner.cache.disk.folder import SUBFOLDER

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
