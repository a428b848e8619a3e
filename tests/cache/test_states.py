"""Recurrent states under trees, prefix hits, aborts and preemption."""

import random
from dataclasses import replace

import pytest

from sooner import LLM, OptionError, SamplingParams
from sooner.drafters.neural.recurrent_draft_model import RecurrentDraftModel
from sooner.engine.call import Call
from sooner.models.registry import families
from sooner.text.tokenizer import Tokenizer
from support.decoders import load_decoder, random_tokens
from support.engines import Adversary, Rig
from support.tiny import EOS_TOKEN_ID, save_tiny_model

TEXT = random_tokens(random.Random(0), 1600)
PARAMS = SamplingParams(temperature=1, seed=1, max_tokens=8, ignore_eos=True)


@pytest.fixture(scope="module", params=["qwen3_5_text", "lfm2", "qwen4_moe_text"])
def folder(request, tmp_path_factory):
    [settings] = families()[request.param][0].samples.values()
    save_tiny_model(
        folder := tmp_path_factory.mktemp("states"), request.param, max_position_embeddings=4096, **settings
    )
    return folder


def rig_of(folder, *drafters, **options):
    options = {"pages": 512, "chunk_size": 50, "max_model_len": 4096, "eos": [EOS_TOKEN_ID]} | options
    return Rig(load_decoder(folder), Tokenizer.from_folder(folder), drafters, **options)


def exact(rig, prompt, folder, params=PARAMS):
    [reply], plain = rig.run([(prompt, params)]), rig_of(folder)
    assert rig.trace(reply) == plain.trace(plain.run([(prompt, params)])[0])
    return reply


@pytest.mark.parametrize("seed", range(8))
def test_random_traffic_in_a_small_pool(folder, seed):
    rng, plain = random.Random(seed), rig_of(folder)
    jobs = [
        (
            TEXT[: rng.choice([1, 40, 130, 300])] + random_tokens(rng, rng.randrange(40)),
            replace(PARAMS, seed=number, max_tokens=rng.randint(1, 150)),
        )
        for number in range(16)
    ]
    expected = plain.run([(prompt, replace(params, cache_salt=str(params.seed))) for prompt, params in jobs])
    drafters = [Adversary(expected), *[RecurrentDraftModel(load_decoder(folder, "int8"))] * (seed % 2)]
    room = {"pages": rng.randint(32, 44), "state_slots": 2 + 3 * seed, "chunk_size": rng.choice([7, 16, 50, 224])}
    rig = rig_of(folder, *drafters, draft_tokens=rng.randint(3, 20), **room)
    requests = rig.check_staggered(jobs, rng, map(plain.trace, expected))
    assert rig.faults == 0
    assert sum(request.stats.accepted_tokens for request in requests) > 50
    for drafter in drafters[1:]:
        assert drafter._progress.states.pool.available == room["state_slots"]


@pytest.mark.parametrize("drops_reasoning", [False, True])
def test_no_turn_computes_more_than_what_is_new_and_a_page(folder, drops_reasoning):
    rng, history = random.Random(1), TEXT[:70]
    rig = rig_of(folder, RecurrentDraftModel(load_decoder(folder)), draft_tokens=7)
    seen = 0
    for turn in range(10):
        history = history + random_tokens(rng, rng.randint(5, 40))
        opening = [250, 251, 252, 253] * drops_reasoning
        reply = exact(rig, history + opening, folder, replace(PARAMS, seed=turn, max_tokens=rng.randint(20, 70)))
        assert reply.stats.cached_tokens >= seen - 16
        assert reply.stats.accepted_tokens > reply.stats.output_tokens / 2
        seen = len(history) + len(reply.token_ids) * (not drops_reasoning)
        history = history + reply.token_ids[10 * drops_reasoning :]


def test_a_new_chat_starts_after_a_system_prompt_that_was_seen_once(folder):
    rig, system = rig_of(folder), [*TEXT[:200], EOS_TOKEN_ID]
    chats = [system + random_tokens(random.Random(seed), 300) for seed in (1, 2)]
    assert [exact(rig, chat, folder).stats.cached_tokens for chat in chats] == [0, 192]


def test_where_prompts_have_diverged_once_the_next_one_hits(folder):
    rig = rig_of(folder)
    prompts = [TEXT[:200] + random_tokens(random.Random(seed), 300) for seed in (1, 2, 3)]
    assert [exact(rig, prompt, folder).stats.cached_tokens for prompt in prompts] == [0, 0, 192]


def test_prompts_that_arrive_together_read_their_common_start_once(folder):
    jobs = [(TEXT[:330] + random_tokens(random.Random(seed), 200), replace(PARAMS, seed=seed)) for seed in (1, 2, 3)]
    rig = rig_of(folder, chunk_size=224)
    requests = [rig.engine.prepare(*job) for job in jobs]
    for request in requests:
        request.join(Call())
        rig.engine.add(request)
    rig.drain()
    assert [request.stats.cached_tokens for request in requests] == [0, 320, 320]


def test_a_preempted_request_goes_on_from_its_last_full_page(folder):
    rig = rig_of(folder)
    request = rig.add(TEXT[:40], replace(PARAMS, max_tokens=100))
    while len(request.tokens) < 110:
        rig.step()
    rig.engine.scheduler._preempt(request)
    rig.engine.scheduler.schedule()
    assert request.computed == 96


def test_states_count_against_the_budget(folder):
    with LLM(folder, kv_cache_gb=0.02, threads=1, draft="none") as llm:
        model, paging = llm._engine.model, llm._engine.scheduler.paging
        assert f"and {paging.states.pool.size} states" in llm.settings
        assert 0.015e9 < paging.pool.size * model.page_bytes + paging.states.pool.size * model.state_bytes <= 0.02e9
    with pytest.raises(OptionError, match="raise kv_cache_gb"):
        LLM(folder, kv_cache_gb=(model.page_bytes + model.state_bytes) / 1e9, draft="none")
