"""Models that transformers runs, as targets and as draft models."""

import sys
from dataclasses import replace

import pytest
import safetensors.torch
import torch
import transformers

from sooner import LLM, ModelError, OptionError, Reply, RequestError, SamplingParams
from support.architectures import SETTINGS, greedy, tiny_module
from support.engines import Adversary
from support.tiny import save_tiny_model, save_tiny_tokenizer

PROMPT = list(b"a prompt")
GREEDY = SamplingParams(temperature=0, seed=1, max_tokens=40, ignore_eos=True)
BRANCHES_BELOW = {"gemma2": 24, "gpt_neo": 0, "bloom": 0, "mamba": 0, "bamba": 0}


def load(model, **options):
    return LLM(model, **{"threads": 1, "max_batch": 4} | options)


def save(module, folder):
    module.save_pretrained(folder)
    save_tiny_tokenizer(folder)
    return folder


@pytest.mark.parametrize("architecture", SETTINGS)
def test_trees_chains_or_plain_decoding_as_the_model_allows(architecture, caplog):
    module = tiny_module(architecture)
    prompts = [PROMPT, PROMPT * 3]
    known = [
        Reply(token_ids=greedy(module, one, 40), prompt_token_ids=one, seed=seed) for seed, one in enumerate(prompts)
    ]
    llm = load(module, draft=Adversary(known), draft_tokens=10, chunk_size=5)
    replies = llm.generate(prompts, [replace(GREEDY, seed=0), GREEDY])
    assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in known]
    assert len(set(replies[0].token_ids)) > 3
    assert llm._engine.model.branches_below == BRANCHES_BELOW.get(architecture, sys.maxsize)
    is_recurrent = architecture in ("mamba", "bamba")
    assert ("decodes plainly" in caplog.text) == is_recurrent == (replies[0].stats.accepted_tokens == 0)
    assert "rounding can vary" in caplog.text
    assert not llm._engine.model._sequences


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "bloom"])
@pytest.mark.parametrize("verifier", ["match", "rejection"])
def test_a_loaded_model_drafts_for_itself(architecture, verifier):
    module = tiny_module(architecture)
    llm = load(module, draft=["none", module], draft_tokens=8, verifier=verifier)
    for reply in (llm.generate(PROMPT * 3, GREEDY)[0], llm.generate(PROMPT * 3, GREEDY)[0]):
        assert reply.token_ids == greedy(module, PROMPT * 3, 40)
        assert reply.stats.tokens_per_step > 1.9
        assert reply.stats.cached_tokens == 0


@pytest.mark.parametrize("architecture", ["gpt2", "mamba"])
def test_prompt_logprobs_and_preemption(architecture):
    module, prompt = tiny_module(architecture), PROMPT * 2
    llm = load(module, chunk_size=5)
    llm._engine.scheduler.paging.pool.grow([], 16 * (llm._engine.scheduler.paging.pool.size - 5))
    replies = llm.generate([prompt, prompt], replace(GREEDY, prompt_logprobs=0))
    expected = module(torch.tensor([prompt])).logits[0].log_softmax(-1)[range(15), prompt[1:]].tolist()
    for reply in replies:
        assert reply.token_ids == greedy(module, prompt, 40)
        assert [score.logprob for entry in reply.prompt_logprobs[1:] for score in entry.values()] == pytest.approx(
            expected, abs=1e-4
        )
    assert replies[1].stats.preemptions


def test_a_wide_tree_near_the_end_keeps_its_view_through_a_local_layer():
    module = tiny_module("gpt_neo")
    known = Reply(token_ids=greedy(module, PROMPT, 14), prompt_token_ids=PROMPT, seed=1)
    llm = load(module, draft=Adversary([known], nodes=40), draft_tokens=40)
    assert llm.generate(PROMPT, replace(GREEDY, max_tokens=14))[0].token_ids == known.token_ids


def test_the_context_ends_where_longrope_would_change_its_frequencies():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    module = tiny_module("phi3", original_max_position_embeddings=20, rope_parameters=rope)
    [reply] = load(module, draft=module, draft_tokens=8).generate(PROMPT, GREEDY)
    assert (reply.token_ids, reply.finish_reason) == (greedy(module, PROMPT, 12), "length")


def test_a_model_may_be_resized_between_engines():
    module = tiny_module("gpt2")
    load(module)
    module.resize_token_embeddings(300, mean_resizing=False)
    assert load(module).generate([299], GREEDY)[0].token_ids == greedy(module, [299], 40)


def test_a_model_in_training_runs_without_dropout_and_stays_so():
    module = tiny_module("gpt2")
    expected = greedy(module, PROMPT, 40)
    assert load(module.train()).generate(PROMPT, GREEDY)[0].token_ids == expected
    assert all(part.training for part in module.modules())


def test_native_and_adapted_models_draft_for_each_other(tmp_path):
    module = save_tiny_model(tmp_path)
    expected = greedy(module, PROMPT * 5, 40)
    for target, draft in ((module, tmp_path), (tmp_path, module)):
        llm = load(target, draft=["none", draft], draft_tokens=6)
        for _ in range(2):
            [reply] = llm.generate("a prompt" * 5, GREEDY)
            assert reply.token_ids == expected
            assert reply.stats.tokens_per_step > 2
    assert "on transformers" in load(tmp_path, backend="transformers").settings


@pytest.mark.parametrize("verifier", ["match", "rejection", "block"])
@pytest.mark.parametrize("rows", [(1024, 1088), (1088, 1024)])
def test_vocabularies_that_are_padded_differently(tmp_path, rows, verifier):
    module = save_tiny_model(tmp_path / "1088", vocab_size=1088)
    module.resize_token_embeddings(1024)
    save(module, tmp_path / "1024")
    target, draft = (tmp_path / str(count) for count in rows)
    for params in (GREEDY, replace(GREEDY, temperature=1, repetition_penalty=1.2, logit_bias={rows[0] - 1: 3})):
        llm = load(target, draft=["none", draft], draft_tokens=4, verifier=verifier)
        [reply], [plain] = llm.generate(PROMPT, params), load(target, draft="none").generate(PROMPT, params)
        assert reply.token_ids == plain.token_ids or (params.temperature and verifier != "match")
        assert reply.stats.accepted_tokens > 8
        assert llm._engine.speculator.ensemble.faults == 0


def test_a_draft_model_with_a_short_context_never_limits_the_target():
    module = tiny_module("gpt2")
    llm = load(module, draft=["none", tiny_module("gpt2", n_positions=16)], draft_tokens=8, verifier="block")
    assert llm.generate(PROMPT, GREEDY)[0].token_ids == greedy(module, PROMPT, 40)
    assert llm._engine.speculator.ensemble.faults == 0


def test_tokenizers_of_loaded_models(tmp_path):
    module = tiny_module("gpt2")
    with pytest.raises(RequestError, match="no tokenizer"):
        load(module).generate("text")
    for options in ({"stop": "a"}, {"structured_outputs": {"regex": "a"}}):
        with pytest.raises(RequestError, match="no tokenizer"):
            load(module).generate(PROMPT, replace(GREEDY, **options))
    save_tiny_tokenizer(tmp_path)
    messages = [{"role": "user", "content": "hi"}]
    tokenizers = (tmp_path, transformers.AutoTokenizer.from_pretrained(tmp_path))
    by_folder, by_object = (load(module, tokenizer=one).chat(messages, GREEDY)[0] for one in tokenizers)
    assert by_folder.text == by_object.text != ""


def test_refusals(tmp_path):
    folder = save(tiny_module("gpt2"), tmp_path / "gpt2")
    assert load(folder).generate("a prompt", GREEDY)[0].token_ids == greedy(tiny_module("gpt2"), PROMPT, 40)
    with pytest.raises(OptionError, match="int8 needs the native decoder"):
        load(folder, weights="int8")
    with pytest.raises(ModelError, match="cannot draft"):
        load(folder, draft=tiny_module("mamba"))
    with pytest.raises(ModelError, match="no causal language model"):
        load(torch.nn.Linear(2, 2))
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    del weights["transformer.h.1.mlp.c_fc.weight"]
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    with pytest.raises(ModelError, match=r"lacks the tensor transformer\.h\.1\.mlp"):
        load(folder)
