"""Weights that a model's files hold, but that would not run."""

import json

import pytest
import safetensors.torch
import torch

from sooner import LLM, ModelError, SamplingParams
from support.architectures import tiny_module
from support.tiny import save_tiny_model, save_tiny_tokenizer

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
both_paths = pytest.mark.parametrize("backend", ["auto", "transformers"])


def answer(folder, **options):
    with LLM(folder, threads=1, kv_cache_gb=0.01, **options) as llm:
        return llm.generate("a prompt", GREEDY)[0].token_ids


def configure(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def edit_weights(folder, edit):
    path = folder / "model.safetensors"
    safetensors.torch.save_file(edit(safetensors.torch.load(path.read_bytes())), path)


@both_paths
@pytest.mark.parametrize(
    ("saved", "changed", "tensor"),
    [
        ({}, {"num_hidden_layers": 1}, r"model\.layers\.1\..* and 8 more"),
        ({"attention_bias": True}, {"attention_bias": False}, r"self_attn\.k_proj\.bias"),
        ({"mlp_bias": True}, {"mlp_bias": False}, r"down_proj\.bias"),
        ({"architecture": "qwen3"}, {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}, "k_norm"),
    ],
    ids=["layers", "attention_bias", "mlp_bias", "qk_norm"],
)
def test_weights_that_the_config_leaves_out_are_refused(tmp_path, backend, saved, changed, tensor):
    save_tiny_model(tmp_path, **saved)
    configure(tmp_path, **changed)
    with pytest.raises(ModelError, match=rf"{tensor}.*config\.json leaves unused"):
        answer(tmp_path, backend=backend)


@both_paths
def test_a_bias_on_the_head_is_refused(tmp_path, backend):
    save_tiny_model(tmp_path)
    edit_weights(tmp_path, lambda weights: weights | {"lm_head.bias": torch.ones(259)})
    with pytest.raises(ModelError, match=r"lm_head\.bias"):
        answer(tmp_path, backend=backend)


@both_paths
def test_harmless_extras_load(tmp_path, backend):
    save_tiny_model(tmp_path, tie_word_embeddings=True)
    expected = answer(tmp_path)
    names = [
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.1.self_attn.k_scale",
        "model.layers.2.eh_proj.weight",
        "model.layers.2.self_attn.q_proj.weight",
        "model.mtp_layers.0.input_proj.weight",
        "mtp.layers.0.mlp.up_proj.weight",
        "model.vision_tower.encoder.layers.0.mlp.fc1.weight",
        "model.mm_projector.0.weight",
        "v_head.summary.weight",
    ]
    extras = {name: torch.ones(4) for name in names}
    edit_weights(tmp_path, lambda old: old | extras | {"lm_head.weight": old["model.embed_tokens.weight"].clone()})
    assert answer(tmp_path, backend=backend) == expected


def test_a_checkpoint_of_the_bare_decoder_with_its_masks(tmp_path):
    tiny_module("gpt2").save_pretrained(tmp_path)
    save_tiny_tokenizer(tmp_path)
    expected = answer(tmp_path)
    masks = {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "h.0.attn.masked_bias": torch.ones(())}
    edit_weights(tmp_path, lambda old: {name.removeprefix("transformer."): one for name, one in old.items()} | masks)
    assert answer(tmp_path) == expected
    configure(tmp_path, n_layer=1)
    with pytest.raises(ModelError, match=r"h\.1\..*leaves unused"):
        answer(tmp_path)


@both_paths
def test_a_draft_model_may_be_cut_short(model, tmp_path, backend):
    save_tiny_model(tmp_path)
    configure(tmp_path, num_hidden_layers=1)
    assert answer(model, draft=tmp_path, draft_tokens=2, backend=backend) == answer(model)
