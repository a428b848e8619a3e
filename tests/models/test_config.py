import json
import math

import pytest
import torch
import transformers

from sooner.errors import ModelError
from sooner.models.architecture import Architecture, UnsupportedArchitectureError
from sooner.models.registry import families

MIXED = ["sliding_attention", "full_attention"]
ONE_WINDOW = ("mistral", "ministral3", "mixtral", "phi3")


def write(folder, name="config.json", **content):
    (folder / name).write_text(json.dumps(content))
    return folder


def assert_describes_what_transformers_builds(folder):
    _, inventory, builder = (architecture := Architecture.from_folder(folder)).outline()
    expected = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(expected)
    specs = [wanted.spec(torch.float32) for wanted in inventory.matrices]
    weights = sum(spec.bytes // 4 for spec in specs)
    biases = sum(
        spec.bytes // 4 // spec.inputs for spec, one in zip(specs, inventory.matrices, strict=True) if one.has_bias
    )
    small = sum(math.prod(shape) for name, shape in inventory.tensors.items() if "layer_scalar" not in name)
    assert weights + biases + small == sum(parameter.numel() for parameter in model.parameters())
    assert builder.norm_epsilon == (expected.norm_eps if expected.model_type == "lfm2" else expected.rms_norm_eps)
    assert architecture.config.max_positions == expected.max_position_embeddings
    shared = getattr(expected, "sliding_window", None) if expected.model_type in ONE_WINDOW else None
    attending = [layer.self_attn for layer in model.model.layers if hasattr(layer, "self_attn")]
    windows = [getattr(attention, "sliding_window", shared) or 0 for attention in attending]
    assert [cache.window for cache in builder.caches if cache.heads] == windows


@pytest.mark.parametrize("family", families())
def test_a_silent_config_means_what_it_does_in_transformers(tmp_path, family):
    index = {"n_heads": 4, "kv_heads": 1, "head_dim": 256, "budget": 64, "compress_ratio": 4}
    without_defaults = {f"indexer_{key}": value for key, value in index.items() if family == "qwen4_exp_text"}
    assert_describes_what_transformers_builds(write(tmp_path, model_type=family, **without_defaults))


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize(
    "stored",
    [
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
    assert_describes_what_transformers_builds(write(tmp_path, model_type=family, **stored))


@pytest.mark.parametrize(
    ("stored", "named"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"model_type": "olmoe"}, "olmoe"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "llama", "architectures": ["LlamaForCausalLMEagle3"]}, "LlamaForCausalLMEagle3"),
        ({"model_type": "llama", "hidden_act": "gelu"}, "activation 'gelu'"),
        ({"model_type": "llama", "rope_scaling": {"rope_type": "dynamic"}}, "RoPE type 'dynamic'"),
        ({}, "no architecture"),
    ],
)
def test_other_architectures_are_refused_by_name(tmp_path, stored, named):
    with pytest.raises(UnsupportedArchitectureError, match=named):
        Architecture.from_folder(write(tmp_path, **stored))


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised with hqq"),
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
        Architecture.from_folder(write(tmp_path, model_type="mistral", **stored))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(("stored", "context"), [(32768, 131072), (131072, 131072), (200000, 200000)])
def test_yarn_lengthens_the_context(tmp_path, stored, context):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    write(tmp_path, model_type="qwen2", max_position_embeddings=stored, rope_scaling=yarn)
    assert Architecture.from_folder(tmp_path).config.max_positions == context
