import json

import pytest
import torch
import transformers

from sooner.errors import ModelError
from sooner.models.config import DecoderConfig, UnsupportedArchitectureError

MIXED = ["sliding_attention", "full_attention"]


def write(folder, name="config.json", **content):
    (folder / name).write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize(
    "stored",
    [
        {},
        {"num_hidden_layers": 2, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
        {"num_hidden_layers": 2, "hidden_size": 256, "num_attention_heads": 16, "num_key_value_heads": 4},
        {"num_hidden_layers": 2, "head_dim": 48, "rms_norm_eps": 1e-5, "sliding_window": None},
        {"num_hidden_layers": 3, "sliding_window": 7, "max_window_layers": 1},
        {"num_hidden_layers": 3, "sliding_window": 7, "max_window_layers": 1, "use_sliding_window": True},
        {"use_sliding_window": True},
        {"num_hidden_layers": 2, "head_dim": 8, "sliding_window": 7, "use_sliding_window": True, "layer_types": MIXED},
    ],
    ids=str,
)
def test_describes_the_model_that_transformers_builds(tmp_path, family, stored):
    config = DecoderConfig.from_folder(write(tmp_path, model_type=family, **stored))
    expected = transformers.AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(expected)
    layers = model.model.layers
    attention, mlp = layers[0].self_attn, layers[0].mlp
    shared_window = expected.sliding_window if family == "mistral" else None

    assert (config.vocab_size, config.hidden_size) == model.lm_head.weight.shape
    assert config.intermediate_size == mlp.up_proj.out_features
    assert config.num_layers == len(layers)
    assert config.head_dim == attention.head_dim
    assert config.num_heads * config.head_dim == attention.q_proj.out_features
    assert config.num_kv_heads * config.head_dim == attention.k_proj.out_features
    assert config.norm_eps == model.model.norm.variance_epsilon
    assert config.max_positions == expected.max_position_embeddings
    assert config.tied_embeddings == (model.lm_head.weight is model.model.embed_tokens.weight)
    assert config.qkv_bias == (attention.q_proj.bias is not None)
    assert config.output_bias == (attention.o_proj.bias is not None)
    assert config.mlp_bias == (mlp.up_proj.bias is not None)
    assert config.qk_norm == hasattr(attention, "q_norm")
    assert config.windows == tuple(getattr(layer.self_attn, "sliding_window", shared_window) for layer in layers)
    assert len(config.rope.inverse_frequencies) == config.head_dim // 2


@pytest.mark.parametrize(
    ("stored", "named"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"model_type": "qwen3_moe"}, "qwen3_moe"),
        ({"model_type": "llama", "architectures": ["LlamaForCausalLMEagle3"]}, "LlamaForCausalLMEagle3"),
        ({"model_type": "llama", "hidden_act": "gelu"}, "activation 'gelu'"),
        ({"model_type": "llama", "rope_scaling": {"rope_type": "longrope"}}, "RoPE type 'longrope'"),
        ({}, "no architecture"),
    ],
)
def test_other_architectures_are_refused_by_name(tmp_path, stored, named):
    with pytest.raises(UnsupportedArchitectureError, match=named):
        DecoderConfig.from_folder(write(tmp_path, **stored))


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, r"already quantised \(awq\)"),
        ({"hidden_size": "4096"}, "hidden_size"),
        ({"vocab_size": None}, "vocab_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ({"num_key_value_heads": 5}, "must divide"),
        ({"head_dim": 7}, "even"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"tie_word_embeddings": "false"}, "true or false"),
        ({"sliding_window": 0}, "sliding_window"),
        ({"layer_types": MIXED}, "must list 32 layers"),
        ({"layer_types": ["linear_attention"] * 32}, "linear_attention"),
    ],
)
def test_unusable_values_get_one_line(tmp_path, stored, cause):
    with pytest.raises(ModelError, match=cause) as caught:
        DecoderConfig.from_folder(write(tmp_path, model_type="mistral", **stored))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(("stored", "context"), [(32768, 131072), (131072, 131072), (200000, 200000)])
def test_yarn_lengthens_the_context(tmp_path, stored, context):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    write(tmp_path, model_type="qwen2", max_position_embeddings=stored, rope_scaling=yarn)
    assert DecoderConfig.from_folder(tmp_path).max_positions == context
