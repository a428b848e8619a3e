"""Real configurations. What one leaves out is the family's default, which is that of a real model too."""

from typing import Any

from gpu_report import sized
from gpu_report.random_models import STORED

Config = dict[str, Any]

_TINY = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
_TINY_DELTA = {"num_hidden_layers": 2, "full_attention_interval": 2, "linear_num_key_heads": 1}
_TINY_DELTA |= {"linear_num_value_heads": 1, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
_TINY_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN3 = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128, "tie_word_embeddings": False}

DENSE = _QWEN3 | {"model_type": "qwen3", "num_hidden_layers": 36, "num_key_value_heads": 8}
DENSE |= {"hidden_size": 4096, "intermediate_size": 12288} | sized({}, _TINY)
RECURRENT = {"model_type": "qwen3_5_text", "vocab_size": 248320, "num_hidden_layers": 32, "tie_word_embeddings": False}
RECURRENT |= sized({}, _TINY | _TINY_DELTA)
EXPERTS = _QWEN3 | {"model_type": "qwen3_moe", "num_hidden_layers": 48, "num_key_value_heads": 4}
EXPERTS |= {"hidden_size": 2048, "num_experts": 128, "norm_topk_prob": True} | sized({}, _TINY | _TINY_EXPERTS)
DENSE_GGUF = DENSE | {STORED: sized("Q4_K_M", "Q4_0")}

MODELS = {"Qwen3-8B": DENSE, "Qwen3.5-9B": RECURRENT, "Qwen3-30B-A3B": EXPERTS}


def _heads(heads: int, kv_heads: int, hidden: int, units: int) -> Config:
    sizes = {"hidden_size": hidden, "intermediate_size": units}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads}


_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [4.0] * 48}
_PHI_4_MINI = _heads(24, 8, 3072, 8192) | {"partial_rotary_factor": 0.75, "rope_scaling": _LONG_ROPE}
_E2B = _heads(8, 1, 1536, 6144) | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "num_hidden_layers": 4}
_E2B |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "final_logit_softcapping": 30.0}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
_GEMMA_26B = _heads(16, 8, 2816, 2112) | _KEYS_AS_VALUES | {"num_global_key_value_heads": 2, "enable_moe_block": True}
_GEMMA_26B |= {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
_GEMMA_12B = _heads(16, 8, 3840, 15360) | _KEYS_AS_VALUES | {"num_global_key_value_heads": 1}
_GRANITE = {"embedding_multiplier": 12.0, "attention_multiplier": 1 / 64, "residual_multiplier": 0.22}
_GRANITE |= {"logits_scaling": 6.0}
_GRANITE_MOE = _GRANITE | _heads(24, 8, 1536, 512) | {"num_local_experts": 40, "num_experts_per_tok": 8}
_FAMILIES: dict[str, tuple[str, Config]] = {
    "Qwen3-8B": ("qwen3", DENSE),
    "Qwen3.5-9B": ("qwen3_5_text", RECURRENT),
    "Qwen3-30B-A3B": ("qwen3_moe", EXPERTS),
    "Qwen3-8B in GGUF": ("qwen3", DENSE_GGUF),
    "gpt-oss-20b": ("gpt_oss", {"num_local_experts": 32}),
    "Gemma 4 E2B": ("gemma4_text", _E2B),
    "Qwen4": ("qwen4_text", {}),
    "Llama 3.1 8B": ("llama", _heads(32, 8, 4096, 14336)),
    "SmolLM2-135M": ("llama", _heads(9, 3, 576, 1536) | {"tie_word_embeddings": True}),
    "Gemma 3 4B": ("gemma3_text", _heads(8, 4, 2560, 10240)),
    "Gemma 4 12B": ("gemma4_unified_text", _GEMMA_12B),
    "Gemma 4 26B-A4B": ("gemma4_text", _GEMMA_26B),
    "Granite 3.1 2B": ("granite", _GRANITE | _heads(32, 8, 2048, 8192)),
    "Granite 3.1 3B-A800M": ("granitemoe", _GRANITE_MOE),
    "LFM2": ("lfm2", {"full_attn_idxs": [1]}),
    "Ministral 3 8B": ("ministral3", {}),
    "Mistral 7B": ("mistral", {}),
    "Mixtral 8x7B": ("mixtral", {"num_hidden_layers": 1}),
    "Phi-3 mini": ("phi3", {}),
    "Phi-4 mini": ("phi3", _PHI_4_MINI | {"max_position_embeddings": 131072}),
    "Qwen2.5-7B": ("qwen2", _heads(28, 4, 3584, 18944)),
    "Qwen3.5-35B-A3B": ("qwen3_5_moe_text", {}),
    "Qwen4 MoE": ("qwen4_moe_text", {}),
    "Qwen3.8-Flash-Next": (
        "qwen4_exp_text",
        {"indexer_n_heads": 4, "indexer_head_dim": 128, "partial_rotary_factor": 0.25},
    ),
    "SmolLM3": ("smollm3", {}),
}
_INDEXER = {"indexer_kv_heads": 1, "indexer_budget": 2048, "indexer_compress_ratio": 4}
_ONE_OF_EACH_KIND = dict.fromkeys(("full_attention_interval", "sliding_window_pattern", "no_rope_layer_interval"), 2)


def families() -> dict[str, Config]:
    """A model of every family, at its real widths, with one layer of each kind."""
    shallow = {}
    for name, (kind, config) in list(_FAMILIES.items())[: sized(None, len(MODELS))]:
        layers = config.get("num_hidden_layers", 2)
        depth = {"model_type": kind, "num_hidden_layers": layers if layers <= 4 else 2}
        shallow[name] = _INDEXER | config | _ONE_OF_EACH_KIND | depth
    return shallow
