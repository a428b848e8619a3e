"""Verifiers as users choose them, with real draft models."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from sooner import LLM, OptionError, SamplingParams
from sooner.verifiers import MatchVerifier, RejectionVerifier
from support.tiny import save_tiny_model

PARAMS = SamplingParams(temperature=0.8, seed=42, max_tokens=40, ignore_eos=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tiny_model(folder := tmp_path_factory.mktemp("model"))
    return folder


def load(folder, **options):
    return LLM(folder, **{"draft": folder, "threads": 1, "kv_cache_gb": 0.01} | options)


@pytest.mark.parametrize("verifier", ["match", "rejection", "block"])
def test_a_seed_repeats_alone_and_in_a_batch_and_guesses_pass(folder, verifier):
    llm = load(folder, verifier=verifier)
    replies = [*(llm.generate("hello", PARAMS)[0] for _ in range(4)), llm.generate(["other", "hello"], PARAMS)[1]]
    assert len({tuple(reply.token_ids) for reply in replies}) == 1
    assert llm.generate("hello", replace(PARAMS, seed=43))[0].token_ids != replies[0].token_ids
    assert verifier == "match" or replies[0].stats.tokens_per_step > 3.5


@pytest.mark.parametrize("verifier", ["rejection", "block"])
@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 1, "repetition_penalty": 1.5, "logprobs": 2}])
def test_without_chance_the_text_is_plain_decodings(folder, verifier, options):
    params = replace(PARAMS, **options)
    [plain], [reply] = (
        load(folder, **one).generate("hello", params) for one in ({"draft": "none"}, {"verifier": verifier})
    )
    assert (reply.token_ids, reply.logprobs) == (plain.token_ids, plain.logprobs)
    assert reply.stats.accepted_tokens > 20


@pytest.mark.parametrize("verifier", ["rejection", "block"])
def test_a_grammar_masks_the_samples(folder, verifier):
    params = replace(PARAMS, structured_outputs={"regex": "[ab]{12}-[0-9]{5}"})
    [reply] = load(folder, verifier=verifier).generate("hello", params)
    assert (len(reply.text), reply.text[12], reply.text[13:].isdigit()) == (18, "-", True)
    assert reply.stats.tokens_per_step > 3


@pytest.mark.parametrize("verifier", [MatchVerifier, RejectionVerifier])
def test_global_generators_neither_matter_nor_change(folder, verifier):
    class Recording(verifier):
        def verify(self, claims, logits):
            drafts.extend(claim.tree.tokens for claim in claims)
            meddle()
            return super().verify(claims, logits)

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    def consume():
        return random.random(), np.random.rand(3), torch.rand(5)

    def reseed():
        return random.seed(1), np.random.seed(2), torch.manual_seed(3)

    runs = []
    for meddle in (states, consume, reseed):
        drafts, before = [], states()
        [reply] = load(folder, verifier=Recording(), draft_tokens=5, seed=7).generate("hi", replace(PARAMS, seed=None))
        runs.append((drafts, reply.token_ids))
        assert (states() == before) == (meddle is states)
    assert runs[0] == runs[1] == runs[2]
    assert any(runs[0][0])


def test_guesses_that_are_not_sampled_combine_and_leave_the_text(folder):
    llm = load(folder, verifier="block", draft=f"{folder}:sample=false")
    assert "suffix" in llm.settings
    [reply], [plain] = (one.generate("hello", PARAMS) for one in (llm, load(folder, draft="none")))
    assert reply.token_ids == plain.token_ids
    assert reply.stats.accepted_tokens


def test_a_verifier_from_a_file(folder, tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "from sooner.verifiers import Verdict, Verifier\n"
        "class Constant(Verifier):\n"
        "    def __init__(self, token): self.token = token\n"
        "    def verify(self, claims, logits): return [Verdict([], [self.token]) for _ in claims]\n"
    )
    assert load(folder, verifier=f"{file}:Constant:token=97").generate("hi", PARAMS)[0].text == "a" * 40


def test_synthetic_settings(folder):
    [reply] = load(folder, verifier="synthetic:rates=[1, 1]").generate("hi", PARAMS)
    assert reply.stats.tokens_per_step == 3


@pytest.mark.parametrize(
    ("verifier", "draft", "phrase"),
    [
        ("rejection", ["suffix", "{}"], "cannot be merged"),
        ("rejection", ["auto", "{}"], "cannot be merged"),
        ("block", ["{}", "{}"], "cannot be merged"),
        ("block", ["{}:tree=true"], "only on a chain"),
        ("rejectoin", [], "did you mean 'rejection'"),
        ("synthetic", [], "length or rates"),
        ("synthetic:rates=[0.1,0.5]", [], "non-increasing"),
        ("match:length=3", [], "no setting 'length'"),
    ],
)
def test_refusals_at_the_start(folder, verifier, draft, phrase):
    with pytest.raises(OptionError, match=phrase):
        load(folder, verifier=verifier, draft=[one.format(folder) for one in draft])
