"""Through transformers: Gemma models that share keys and values between layers, and models that also take images."""

import pytest
import torch
import transformers

from sooner import LLM, ModelError, Reply, SamplingParams
from support.architectures import greedy, tiny_module
from support.engines import Adversary
from support.tiny import VOCAB_SIZE, save_tiny_tokenizer

PROMPT = list(b"a prompt")


def check_speculation(model, module):
    known = Reply(token_ids=greedy(module, PROMPT, 30), prompt_token_ids=PROMPT, seed=1)
    llm = LLM(model, backend="transformers", draft=Adversary([known]), draft_tokens=10, chunk_size=5, threads=1)
    [reply] = llm.generate(PROMPT, SamplingParams(temperature=0, seed=1, max_tokens=30, ignore_eos=True))
    assert reply.token_ids == known.token_ids
    assert len(set(reply.token_ids)) > 3
    assert 0 < reply.stats.accepted_tokens < reply.stats.drafted_tokens
    assert llm._engine.model.branches_below


@pytest.mark.parametrize("architecture", ["gemma3n_text", "gemma4_text"])
def test_layers_that_share_keys_and_values_speculate(tmp_path, architecture):
    settings = {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 24,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "hidden_size_per_layer_input": 8,
        "intermediate_size": 64,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 128,
        "tie_word_embeddings": False,
    }
    if architecture == "gemma3n_text":
        settings |= {"activation_sparsity_pattern": [0.0] * 4, "laurel_rank": 4}
    module = tiny_module(architecture, **settings)
    module.save_pretrained(tmp_path)
    save_tiny_tokenizer(tmp_path)
    check_speculation(tmp_path, module)


@pytest.mark.parametrize("text_type", ["mistral", "ministral3"])
def test_mistral3_runs_on_text(tmp_path, text_type):
    shape = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "head_dim": 8,
    }
    text = {"model_type": text_type, "vocab_size": VOCAB_SIZE, "num_key_value_heads": 2, "initializer_range": 0.3}
    config = transformers.Mistral3Config(
        text_config=shape | text, vision_config=shape | {"image_size": 28, "patch_size": 14}, tie_word_embeddings=False
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module = transformers.Mistral3ForConditionalGeneration(config).eval()
    module.save_pretrained(tmp_path)
    save_tiny_tokenizer(tmp_path)
    check_speculation(tmp_path, module)
    module.config.text_config.num_hidden_layers = 1
    module.config.save_pretrained(tmp_path)
    for backend in ("auto", "transformers"):
        with pytest.raises(ModelError, match=r"layers\.1\..*leaves unused"):
            LLM(tmp_path, backend=backend)
