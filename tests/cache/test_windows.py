"""Layers with a window give their old pages back, and prefix hits stay exact."""

import random
from dataclasses import replace

import pytest

from sooner import LLM, SamplingParams
from sooner.cache.windows import window_span
from sooner.text.tokenizer import Tokenizer
from support.decoders import load_decoder, random_tokens
from support.engines import Adversary, Rig
from support.tiny import save_tiny_model

WINDOW, CHUNK = 40, 32
SPAN = window_span(WINDOW, CHUNK)
TEXT = random_tokens(random.Random(0), 1600)
PARAMS = SamplingParams(temperature=1, seed=1, max_tokens=8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    layers = {"num_hidden_layers": 4, "use_sliding_window": True, "max_window_layers": 1}
    folder = tmp_path_factory.mktemp("windows")
    save_tiny_model(folder, "qwen2", sliding_window=WINDOW, max_position_embeddings=4096, **layers)
    return folder


def rig_of(folder, *drafters, **options):
    options = {"pages": 512, "window_pages": 512, "chunk_size": CHUNK, "max_model_len": 4096} | options
    return Rig(load_decoder(folder), Tokenizer.from_folder(folder), drafters, **options)


def cached_and_exact(rig, prompt, folder):
    [reply], plain = rig.run([(prompt, PARAMS)]), rig_of(folder, window_pages=0)
    assert rig.trace(reply) == plain.trace(plain.run([(prompt, PARAMS)])[0])
    return reply.stats.cached_tokens


def test_the_memory_that_is_touched_follows_the_window_and_not_the_text(folder):
    touched = []
    for length in (800, 1600):
        rig = rig_of(folder)
        rig.run([(TEXT[:length], replace(PARAMS, max_tokens=length // 2))])
        touched.append(sum(map(bool, rig.paging.window_pool.generations)))
    assert touched[0] == touched[1] <= 4 * SPAN


def test_one_span_of_pages_is_enough_for_any_text(folder):
    assert cached_and_exact(rig_of(folder, window_pages=SPAN), TEXT, folder) == 0


def test_the_next_turn_starts_after_the_answer_or_else_after_the_prompt(folder):
    rig = rig_of(folder)
    [first] = rig.run([(TEXT[:600], replace(PARAMS, seed=2, max_tokens=500))])
    assert cached_and_exact(rig, TEXT[:600] + first.token_ids + [1, 2, 3], folder) == 1088
    # As when a template drops the answer's reasoning, and the tokens that opened it.
    assert cached_and_exact(rig, TEXT[:590] + TEXT[700:730], folder) == 576


def test_where_prompts_have_diverged_once_the_next_one_hits(folder):
    rig = rig_of(folder)
    prompts = [TEXT[:200] + random_tokens(random.Random(seed), 500) for seed in (1, 2, 3)]
    assert [cached_and_exact(rig, prompt, folder) for prompt in prompts] == [0, 0, 192]


@pytest.mark.parametrize("seed", range(6))
def test_random_traffic_on_few_pages(folder, seed):
    rng, plain = random.Random(seed), rig_of(folder, window_pages=0)
    jobs = [
        (
            TEXT[: rng.choice([1, 40, 130, 300])] + random_tokens(rng, rng.randrange(60)),
            SamplingParams(temperature=1, seed=number, max_tokens=rng.randint(1, 120)),
        )
        for number in range(14)
    ]
    expected = plain.run(jobs)
    rig = rig_of(folder, Adversary(expected), draft_tokens=7, pages=rng.randint(32, 90), window_pages=SPAN + 3 * seed)
    requests = rig.check_staggered(jobs, rng, map(plain.trace, expected))
    assert sum(request.stats.accepted_tokens for request in requests) > 50


def test_a_budget_holds_a_context_that_whole_pages_could_not(folder):
    whole_pages = 0.002 * 10**9 // load_decoder(folder).page_bytes
    with LLM(folder, kv_cache_gb=0.002, max_model_len=4096, threads=1) as llm:
        [reply] = llm.generate(TEXT + TEXT, PARAMS)
    assert reply.stats.prompt_tokens > 2 * 16 * whole_pages
    assert reply.token_ids == rig_of(folder, window_pages=0).run([(TEXT + TEXT, PARAMS)])[0].token_ids
