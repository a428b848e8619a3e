"""Learned drafters in the engine: the same text, and the same drafts however a request gets there."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

from sooner import SamplingParams
from sooner.backends.variants import variant_names
from sooner.models.registry import families
from support.engines import Adversary
from support.learned import KINDS, learned_of, load, record_drafts
from support.tiny import save_tiny_model

VERIFIERS = ["match", "rejection", "block"]
PROMPTS = [random.Random(0).choices(range(256), k=length) for length in (70, 33, 16, 1)]
PARAMS = [
    SamplingParams(temperature=seed % 2, seed=seed, max_tokens=30, ignore_eos=True, logprobs=1) for seed in range(4)
]


@pytest.fixture(scope="module")
def plain(target):
    return load(target).generate(PROMPTS, PARAMS)


def run(llm, plain=None):
    replies = llm.generate(PROMPTS, PARAMS)
    assert llm._engine.speculator.ensemble.faults == 0
    assert plain is None or [reply.logprobs for reply in replies] == [reply.logprobs for reply in plain]
    return [reply.stats for reply in replies]


@pytest.mark.parametrize("draft_tokens", [3, 64, 512])
def test_the_text_is_the_same_and_guesses_pass(target, plain, drafter, draft_tokens):
    counts = run(load(target, drafter, draft_tokens=draft_tokens, kv_cache_gb=0.02), plain)
    assert sum(one.accepted_tokens for one in counts) > (0 if draft_tokens == 3 else 12)
    assert draft_tokens > 64 or all(one.drafted_tokens > 0.8 * draft_tokens * one.steps for one in counts)


def test_with_the_planner_and_the_retrieval_drafters(target, plain, drafter):
    llm = load(target, draft=drafter, draft_tokens=None)
    trees = record_drafts(llm)
    llm.generate(PROMPTS[0][:5], PARAMS[0])  # With no backlog to weigh, its first calls do not depend on timing.
    run(llm, plain)
    assert any(trees.values())
    both = load(target, draft=drafter)
    first, again = (sum((Counter(one.accepted_by) for one in run(both, plain)), Counter()) for _ in range(2))
    assert (first["learned"] > 3, again["suffix"] > 30) == (True, True)


def covers_variant(drafter, verifier, variant):
    """The fastest variant runs everything. On the others, each drafter meets one verifier."""
    place = variant_names().index(variant)
    return place == 0 or verifier == VERIFIERS[(place + list(KINDS).index(drafter)) % 3]


@pytest.mark.where(holds=covers_variant)
@pytest.mark.parametrize("verifier", VERIFIERS)
def test_drafts_are_equal_alone_batched_cached_and_chunked(target, drafter, verifier, variant):
    llm = load(target, drafter, verifier=verifier, draft_tokens=9)
    trees = record_drafts(llm)
    for prompt, params in zip(PROMPTS, PARAMS, strict=True):
        llm.generate(prompt, replace(params, cache_salt=str(params.seed)))
    alone = dict(trees)
    assert all(alone.values())
    for cached in (0, 64):
        trees.clear()
        assert run(llm)[0].cached_tokens == cached
        assert trees == alone
    for chunk_size in (1, 7):
        llm = load(target, drafter, verifier=verifier, draft_tokens=9, chunk_size=chunk_size, threads=2)
        trees = record_drafts(llm)
        run(llm)
        assert trees == alone


def test_drafts_survive_runs_preemption_and_being_skipped(target, plain, drafter):
    def drafts(*others, skips=False, pages=None):
        llm = load(target, drafter, *others)
        trees, member = record_drafts(llm), llm._engine.speculator.ensemble._members[-1]
        ask, pool = member.isolation.draft, llm._engine.scheduler.paging.pool
        member.isolation.draft = lambda contexts, *others: ask(
            [one for one in contexts if not skips or len(one.tokens) % 20 < 3], *others
        )
        pool.grow([], 16 * (pool.size - (pages or pool.size)))
        counts = run(llm, plain)
        assert (sum(one.preemptions for one in counts) > 0) == bool(pages)
        return {place: (tree.tokens[:4], tree.probs[:4]) for place, tree in trees.items()}

    expected = drafts()
    for changed in (drafts(Adversary(plain)), drafts(skips=True), drafts(pages=9)):
        common = [place for place in changed.keys() & expected.keys() if len(changed[place][0]) == 4]
        assert len(common) > 8
        assert [changed[place][0][0] for place in common] == [expected[place][0][0] for place in common]
        assert [changed[place][1][0] for place in common] == [expected[place][1][0] for place in common]


def test_the_plain_chain(target, plain, drafter):
    llm = load(target, f"{drafter}:tree=false")
    trees = record_drafts(llm)
    run(llm, plain)
    assert all(tree.parents == list(range(-1, len(tree) - 1)) for tree in trees.values())
    assert max(map(len, trees.values())) == learned_of(llm).depth


def test_guesses_use_the_targets_noise(target, drafter):
    params = [SamplingParams(temperature=50, seed=seed, max_tokens=20, ignore_eos=True) for seed in range(4)]
    replies = load(target, drafter, draft_tokens=4).generate(PROMPTS, params)
    assert sum(reply.stats.accepted_tokens for reply in replies) > 20


@pytest.mark.parametrize("verifier", ["rejection", "block"])
def test_sampled_drafts_keep_the_distribution(target, drafter, verifier):
    """Of the second and third tokens together, given the first. The bias leaves both models the same three tokens."""
    params = SamplingParams(temperature=2, logit_bias=dict.fromkeys((2, 4, 6), 90), max_tokens=4)
    llm = load(target, drafter, verifier=verifier, draft_tokens=9, seed=0)
    replies = llm.generate([5], replace(params, n=900))
    assert sum(reply.stats.accepted_tokens for reply in replies) > 600
    firsts = Counter(reply.token_ids[0] for reply in replies)
    texts = [(first, second, third) for first in firsts for second in (2, 4, 6) for third in (2, 4, 6)]

    def chance(text):
        scored = llm.generate(
            [[5, *text[:-1], last] for last in (2, 4, 6)], SamplingParams(max_tokens=1, prompt_logprobs=0)
        )
        weights = {
            one.prompt_token_ids[-1]: np.exp(one.prompt_logprobs[-1][one.prompt_token_ids[-1]].logprob / 2)
            for one in scored
        }
        return weights[text[-1]] / sum(weights.values())

    seen = Counter(tuple(reply.token_ids[:3]) for reply in replies)
    expected = [firsts[text[0]] * chance(text[:2]) * chance(text) for text in texts]
    assert stats.chisquare([seen[text] for text in texts], expected, ddof=len(firsts) - 1).pvalue > 1e-4


@pytest.mark.parametrize("verifier", ["match", "rejection"])
def test_global_generators_neither_matter_nor_change(target, drafter, verifier):
    runs = []
    for seed in (1, 2):
        llm = load(target, drafter, verifier=verifier, draft_tokens=6)
        runs.append(record_drafts(llm))
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        run(llm)
        assert (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()) == before
    assert runs[0] == runs[1]


def test_features_and_kv_count_against_the_budget(target, drafter):
    bare, drafted = (llm._engine.scheduler.paging.pool.size for llm in (load(target), load(target, drafter)))
    assert drafted < bare / 1.35


@pytest.fixture(scope="module", params=["qwen3_5_text", "qwen4_text"])
def recurrent(request, tmp_path_factory):
    [settings] = families()[request.param][0].samples.values()
    save_tiny_model(
        folder := tmp_path_factory.mktemp("recurrent"), request.param, **settings | {"num_hidden_layers": 8}
    )
    return folder, load(folder, kv_cache_gb=0.1).generate(PROMPTS, PARAMS)


def test_on_a_recurrent_target(recurrent, drafter):
    target, plain = recurrent
    llm = load(target, drafter, draft_tokens=48, kv_cache_gb=0.1, max_batch=4)
    for cached in (0, 64):
        counts = run(llm, plain)
        assert (counts[0].cached_tokens, sum(one.accepted_tokens for one in counts) > 5) == (cached, True)
