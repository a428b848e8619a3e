"""The whole engine on the Triton back end."""

from dataclasses import replace

import pytest
import torch

from sooner import LLM, SamplingParams
from sooner.models import gpu_check
from sooner.testing.distribution import p_value, transition_probs
from support.engines import Adversary
from support.tiny import save_tiny_model

PROMPTS = [list(b"abcabcabcabcabcabca"), list(b"abcabcabcabcabcabcx"), [7]]
PARAMS = [
    SamplingParams(temperature=0, max_tokens=7, logprobs=2, seed=0),
    SamplingParams(temperature=0.9, top_p=0.9, max_tokens=7, logprobs=2, seed=1),
    SamplingParams(temperature=1, repetition_penalty=1.5, max_tokens=7, logprobs=2, seed=2),
]


@pytest.fixture(scope="module")
def load():
    def without_the_check(model, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(gpu_check, "find_fault", lambda *_: None)
            return LLM(model, **{"backend": "triton", "kv_cache_gb": 0.002, "threads": 1} | options)

    return without_the_check


@pytest.fixture(scope="module")
def plain(load, shallow):
    llm = load(shallow, draft="none")
    return [
        llm.generate(prompt, replace(one, cache_salt=str(one.seed)))[0]
        for prompt, one in zip(PROMPTS, PARAMS, strict=True)
    ]


def count_transfers(llm):
    sampler, calls = llm._engine.prepare([0], SamplingParams()).policy.sampler, []
    download = sampler._download
    sampler._download = lambda *vectors: calls.append(1) or download(*vectors)
    return calls


@pytest.mark.parametrize("drafter", ["adversary", "itself", "planned"])
def test_same_text_and_logprobs_in_a_batch_with_trees(load, shallow, plain, drafter):
    options = {
        "adversary": {"draft": Adversary(plain, nodes=6), "draft_tokens": 6, "chunk_size": 9},
        "itself": {"draft": ["none", f"{shallow}:weights=auto"], "draft_tokens": 3},
        "planned": {"draft": f"{shallow}:weights=int8", "max_draft_tokens": 3},
    }[drafter]
    llm = load(shallow, **options)
    replies = llm.generate(PROMPTS, PARAMS)
    assert [(one.token_ids, one.logprobs) for one in replies] == [(one.token_ids, one.logprobs) for one in plain]
    assert llm._engine.speculator.ensemble.faults == 0
    assert sum(one.stats.accepted_tokens for one in replies) >= {"adversary": 3, "itself": 8, "planned": 1}[drafter]


def test_a_step_has_one_transfer_for_drafting_and_one_for_verifying(load, shallow):
    llm = load(shallow, draft=["none", f"{shallow}:weights=auto,tree=false"], draft_tokens=3)
    transfers = count_transfers(llm)
    replies = llm.generate([[1], [2]], SamplingParams(seed=3, max_tokens=9, ignore_eos=True))
    assert [reply.stats.tokens_per_step for reply in replies] == [4, 4]
    assert len(transfers) == 1 + 2 * 2


@pytest.mark.parametrize("verifier", ["match", "rejection"])
def test_the_distribution_is_kept(load, tmp_path, verifier):
    """Without attention's output, the next token depends on the last alone, and the model is a Markov chain."""
    tables = []
    for seed in (0, 1):
        shape = {"vocab_size": 3, "eos_token_id": None, "num_attention_heads": 1, "num_key_value_heads": 1}
        module = save_tiny_model(folder := tmp_path / str(seed), seed=seed, num_hidden_layers=1, **shape)
        with torch.no_grad():
            module.model.layers[0].self_attn.o_proj.weight.zero_()
            module.save_pretrained(folder)
            tables.append(module(torch.arange(3)[:, None]).logits[:, 0])
    llm = load(
        tmp_path / "0",
        draft=["none", f"{tmp_path / '1'}:weights=auto"],
        verifier=verifier,
        draft_tokens=1,
        kv_cache_gb=0.01,
    )
    transfers, params = count_transfers(llm), SamplingParams(temperature=1.5, n=6, seed=0, max_tokens=30)
    replies = llm.generate([0], params)
    assert len(transfers) <= 1 + 2 * max(one.stats.steps for one in replies) + (verifier == "rejection") * len(replies)
    assert 0 < sum(one.stats.accepted_tokens for one in replies) < sum(one.stats.drafted_tokens for one in replies)
    texts = [[0, *reply.token_ids] for reply in replies]
    target, draft = (p_value(texts, transition_probs(table, params), 1) for table in tables)
    assert target > 1e-3
    assert draft < 1e-5, "the test can tell the two apart"


def test_two_ranks_give_the_text_of_one(load, shallow, plain, device):
    if device.type == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    with load(shallow, tensor_parallel=2, draft=Adversary(plain, nodes=4), draft_tokens=4) as llm:
        assert "triton" in llm.settings
        [reply] = llm.generate(PROMPTS[2], PARAMS[2])
    assert reply.token_ids == plain[2].token_ids
    assert reply.stats.accepted_tokens > 0
