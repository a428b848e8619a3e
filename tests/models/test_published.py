"""Configurations in the spellings of published models, which are older or sparser than what transformers now saves."""

import json

import pytest
import torch
import transformers

from sooner.models.architecture import Architecture

SLIDING, FULL = "sliding_attention", "full_attention"
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


def config(kind, *sizes, **others):
    return {"model_type": kind, **dict(zip(SIZES, sizes, strict=False)), **others}


def wrapped(kind, name, text, **others):
    return {"model_type": kind, "architectures": [f"{name}ForConditionalGeneration"], "text_config": text, **others}


def longrope(pairs):
    rope = {"type": "longrope", "short_factor": [1.0] * pairs, "long_factor": [1 + at for at in range(pairs)]}
    lengths = {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096, "sliding_window": 262144}
    return {"rope_scaling": rope, "rope_theta": 1e4, **lengths}


GEMMA3_1B = {"vocab_size": 262144, "sliding_window": 512, "rope_scaling": None, "attn_logit_softcapping": None}
GEMMA3_4B = {"sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
GEMMA4_E2B = {"layer_types": ([SLIDING] * 4 + [FULL]) * 7, "num_kv_shared_layers": 20, "use_double_wide_mlp": True}
GEMMA4_E2B |= dict.fromkeys(["num_experts", "top_k_experts", "num_global_key_value_heads"])
GEMMA4_26B = {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "hidden_size_per_layer_input": 0}
GEMMA4_26B |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
GEMMA4_26B |= {"use_bidirectional_attention": "vision", "sliding_window": 1024}
PHI4_MINI = longrope(48) | {"partial_rotary_factor": 0.75, "tie_word_embeddings": True, "vocab_size": 200064}
MISTRAL_SMALL = {"head_dim": 128, "sliding_window": None, "rope_theta": 1e9, "vocab_size": 131072}
GPT_OSS = {"num_local_experts": 32, "experts_per_token": 4, "rope_theta": 150000, "initial_context_length": 4096}
GPT_OSS["rope_scaling"] = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
MROPE = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_type": "default", "rope_theta": 10000000}
QWEN3_5 = {"rope_parameters": MROPE | {"partial_rotary_factor": 0.25}, "attn_output_gate": True, "mlp_only_layers": []}
QWEN3_5_SMALL = QWEN3_5 | {"linear_num_value_heads": 16, "tie_word_embeddings": True}
LFM2 = {"hidden_size": 1024, "num_hidden_layers": 16, "num_attention_heads": 16, "block_ff_dim": 6656}
PUBLISHED = {
    "Gemma 3 1B": config("gemma3_text", 1152, 6912, 26, 4, 1, **GEMMA3_1B),
    "Gemma 3 4B": wrapped("gemma3", "Gemma3", config("gemma3_text", 2560, 10240, 34, **GEMMA3_4B)),
    "Gemma 4 E2B": wrapped("gemma4", "Gemma4", config("gemma4_text", 1536, 6144, 35, 8, 1, **GEMMA4_E2B)),
    "Gemma 4 26B": wrapped("gemma4", "Gemma4", config("gemma4_text", 2816, 2112, 30, 16, 8, **GEMMA4_26B)),
    "Phi-3.5-mini": config("phi3", 3072, 8192, 32, 32, 32, **longrope(48)),
    "Phi-4-mini": config("phi3", 3072, 8192, 32, 24, 8, **PHI4_MINI),
    "Phi-4": config("phi3", 5120, 17920, 40, 40, 10, rope_scaling=None, sliding_window=None, vocab_size=100352),
    "SmolLM3": config("smollm3", no_rope_layers=[1, 1, 1, 0] * 9, layer_types=[FULL] * 36, sliding_window=None),
    "Ministral 3 3B": wrapped("mistral3", "Mistral3", config("ministral3", 3072, 9216, 26, tie_word_embeddings=True)),
    "Mistral Small": wrapped(
        "mistral3", "Mistral3", config("mistral", 5120, 32768, 40, **MISTRAL_SMALL), tie_word_embeddings=False
    ),
    "Qwen3-30B-A3B": config("qwen3_moe", 2048, 6144, 48, head_dim=128, sliding_window=None, norm_topk_prob=True),
    "Mixtral": config("mixtral", sliding_window=None, head_dim=None),
    "gpt-oss-20b": config("gpt_oss", 2880, 2880, 24, **GPT_OSS),
    "Granite 2B": config("granite", 2048, 8192, 40, 32, 8, rope_scaling=None, tie_word_embeddings=True),
    "Qwen3.5-0.8B": wrapped(
        "qwen3_5", "Qwen3_5", config("qwen3_5_text", 1024, 3584, 24, 8, 2, **QWEN3_5_SMALL), tie_word_embeddings=True
    ),
    "Qwen3.5-35B-A3B": wrapped(
        "qwen3_5_moe", "Qwen3_5Moe", config("qwen3_5_moe_text", **QWEN3_5), tie_word_embeddings=False
    ),
    "LFM2-350M": config("lfm2", full_attn_idxs=[2, 5, 8, 10, 12, 14], **LFM2),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_it_has_as_many_weights_as_in_transformers(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name]))
    inventory = Architecture.from_folder(tmp_path).outline().inventory
    ours = sum(torch.Size(shape).numel() for key, shape in inventory.tensors.items() if "layer_scalar" not in key)
    for wanted in inventory.matrices:
        ours += sum(len(part.kept) for part in wanted.parts) * (wanted.inputs + wanted.has_bias) * (wanted.experts or 1)
    with torch.device("meta"):
        module = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(tmp_path).get_text_config()
        )
    assert ours == module.num_parameters()
