"""From each architecture's metadata to its config.json. Where a key has a second spelling, that is Ollama's."""

import math
from typing import Any

from sooner.weights.gguf.keys import Keys
from sooner.weights.gguf.rope import plain_rope, read_rope

Settings = dict[str, Any]

_SLIDING, _FULL = "sliding_attention", "full_attention"
_HASHING = {
    "layer_multipliers": "layer_multipliers",
    "head_offsets": "ngram_heads_offsets",
    "head_vocab_sizes": "ngram_heads_vocab_sizes",
}
_GEMMA3_27B_LAYERS, _GEMMA3_STRETCHED_CONTEXT = 62, 131072


def _common(keys: Keys, model_type: str, **rope: Any) -> Settings:
    hidden, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_dim = keys.size("attention.key_length", hidden // heads)
    keys.expect("attention.value_length", head_dim)
    return {
        "model_type": model_type,
        "vocab_size": keys.shape("token_embd.weight")[0],
        "tie_word_embeddings": "output.weight" not in keys.tensors,
        "hidden_size": hidden,
        "num_hidden_layers": keys.layers,
        "num_attention_heads": heads,
        "head_dim": head_dim,
        "max_position_embeddings": keys.size("context_length"),
        "rms_norm_eps": keys.number(
            "attention.layer_norm_rms_epsilon", default=1e-6 if "gemma" in model_type else None
        ),
        "rope_parameters": read_rope(keys, head_dim, **rope),
        "attention_bias": keys.has_layer_tensor("attn_q.bias") or keys.has_layer_tensor("attn_qkv.bias"),
        "mlp_bias": keys.has_layer_tensor("ffn_up.bias"),
        "sliding_window": None,
    }


def _uniform(keys: Keys, model_type: str, units: str = "feed_forward_length", **rope: Any) -> Settings:
    """For models whose layers are all of one size."""
    settings = _common(keys, model_type, **rope)
    kv_heads = keys.size("attention.head_count_kv", settings["num_attention_heads"])
    return settings | {"num_key_value_heads": kv_heads, "intermediate_size": keys.size(units)}


def _experts(keys: Keys, count: str = "num_local_experts", chosen: str = "num_experts_per_tok") -> Settings:
    return {count: keys.size("expert_count"), chosen: keys.size("expert_used_count")}


def _windows(keys: Keys, period: int) -> Settings:
    key, window = "attention.sliding_window_pattern", keys.count("attention.sliding_window")
    if isinstance(keys.get(key), list):
        slides = keys.per_layer(key)
    else:
        period = keys.size(key, period)
        slides = [(layer + 1) % period for layer in range(keys.layers)]
    return {"sliding_window": window or None, "layer_types": [_SLIDING if one and window else _FULL for one in slides]}


def llama(keys: Keys) -> Settings:
    return _uniform(keys, "mixtral") | _experts(keys) if keys.count("expert_count") else _uniform(keys, "llama")


def mistral3(keys: Keys) -> Settings:
    growth = keys.number("attention.temperature_scale", "rope.scaling_beta", default=0)
    settings = _uniform(keys, "ministral3" if growth else "mistral")
    settings["rope_parameters"]["llama_4_scaling_beta"] = growth
    return settings


def smollm3(keys: Keys) -> Settings:
    has_rope = keys.get("attention.rope_pattern") and keys.per_layer("attention.rope_pattern")
    return _uniform(keys, "smollm3") | {"no_rope_layers": has_rope or None}


def granite(keys: Keys) -> Settings:
    keys.expect("rope.scaling.finetuned", True)  # Here it says whether there is RoPE at all.
    has_experts = keys.count("expert_count")
    settings = _uniform(keys, "granitemoe") | _experts(keys) if has_experts else _uniform(keys, "granite")
    return settings | {
        "attention_multiplier": keys.number("attention.scale", default=0) or 1 / math.sqrt(settings["head_dim"]),
        "embedding_multiplier": keys.number("embedding_scale", default=0) or 1,
        "residual_multiplier": keys.number("residual_scale", default=0) or 1,
        "logits_scaling": keys.number("logit_scale", default=0) or 1,
    }


def phi3(keys: Keys) -> Settings:
    settings = _uniform(keys, "phi3")
    settings["sliding_window"] = keys.count("attention.sliding_window") or None
    original = "original_max_position_embeddings"
    return settings | {original: settings["rope_parameters"][original]}


def qwen2(keys: Keys) -> Settings:
    return _uniform(keys, "qwen2")


def qwen3(keys: Keys) -> Settings:
    return _uniform(keys, "qwen3")


def qwen3_moe(keys: Keys) -> Settings:
    settings = _uniform(keys, "qwen3_moe", "expert_feed_forward_length") | _experts(keys, "num_experts")
    renormalises = keys.get("norm_top_k_prob", "expert_weights_norm", default=True)
    return settings | {"moe_intermediate_size": settings["intermediate_size"], "norm_topk_prob": renormalises}


def qwen3_5(keys: Keys) -> Settings:
    keys.expect("ssm.v_head_reordered", True)
    keys.expect("norm_top_k_prob", True)
    if keys.count("expert_count"):
        settings = _uniform(keys, "qwen3_5_moe_text", "expert_feed_forward_length") | _experts(keys, "num_experts")
        settings["moe_intermediate_size"] = settings["intermediate_size"]
        settings["shared_expert_intermediate_size"] = keys.size("expert_shared_feed_forward_length")
    else:
        settings = _uniform(keys, "qwen3_5_text")
    if keys.get("attention.recurrent_layers") is not None:
        recurs = keys.per_layer("attention.recurrent_layers")
        settings["layer_types"] = ["linear_attention" if one else _FULL for one in recurs]
    return settings | {
        "partial_rotary_factor": None,
        "full_attention_interval": keys.size("full_attention_interval", 4),
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_num_value_heads": keys.size("ssm.time_step_rank"),
        "linear_value_head_dim": keys.size("ssm.inner_size") // keys.size("ssm.time_step_rank"),
    }


def qwen4(keys: Keys) -> Settings:
    listed = enumerate(keys.per_layer("attention.compress_ratios"))
    ratios = {ratio for layer, ratio in listed if f"blk.{layer}.attn_output.weight" in keys.tensors}
    if len(ratios) != 1 or 0 in ratios:
        raise keys.refusal("attention.compress_ratios")
    settings = qwen3_5(keys) | {
        "model_type": "qwen4_exp_text" if keys.count("expert_count") else "qwen4_text",
        "output_gate_type": "sigmoid",  # No key holds this, and llama.cpp knows no other.
        "hc_count": keys.size("hyper_connection.count"),
        "hc_lowrank": keys.size("hyper_connection.low_rank"),
        "indexer_kv_heads": 1,
        "indexer_n_heads": keys.size("attention.indexer.head_count"),
        "indexer_head_dim": keys.size("attention.indexer.key_length"),
        "indexer_budget": keys.size("attention.indexer.top_k"),
        "indexer_compress_ratio": ratios.pop(),
    }
    if not (layers := keys.integers("ple.layers")):
        return settings
    if len(layers) > 1:
        raise keys.refusal("ple.layers")
    longest, heads = keys.size("ple.ngram_size"), keys.size("ple.heads_per_ngram")
    return settings | {
        "ple_layer_ids": [layers[0] + 1],
        "ngram_size": longest,
        "heads_per_ngram": heads,
        "ple_embed_dim": keys.size("embedding_length_per_layer_input") * heads * (longest - 1),
        "ple_conv_kernel_size": keys.size("ple.conv_kernel"),
        "eos_token_id": keys.count("ple.eos_token_id"),
        "ngram_hashing": {name: keys.integers(f"ple.{key}") for key, name in _HASHING.items()},
    }


def gpt_oss(keys: Keys) -> Settings:
    settings = _common(keys, "gpt_oss", scaling="yarn") | _experts(keys) | _windows(keys, 2)
    settings["rope_parameters"].setdefault("truncate", False)
    keys.expect("rope.freq_base_swa", settings["rope_parameters"]["rope_theta"])
    units = keys.shape("blk.0.ffn_down_exps.weight")[-1]
    return settings | {"num_key_value_heads": keys.size("attention.head_count_kv"), "intermediate_size": units}


def lfm2(keys: Keys) -> Settings:
    settings = _uniform(keys, "lfm2")
    return settings | {
        "norm_eps": settings["rms_norm_eps"],
        "layer_types": [_FULL if heads else "conv" for heads in keys.per_layer("attention.head_count_kv")],
        "conv_L_cache": keys.size("shortconv.l_cache"),
        "conv_bias": keys.has_layer_tensor("shortconv.conv.bias"),
        "intermediate_size": keys.shape("blk.0.ffn_down.weight")[-1],  # Ollama's key may be from before its adjustment.
        "block_auto_adjust_ff_dim": False,
    }


def _gemma(keys: Keys, settings: Settings) -> Settings:
    local = plain_rope(keys.number("rope.freq_base_swa", "rope.local.freq_base", default=1e4))
    settings["rope_parameters"] = {_FULL: settings["rope_parameters"], _SLIDING: local}
    settings["final_logit_softcapping"] = keys.number("final_logit_softcapping", default=0) or None
    return settings | _windows(keys, 6)


def gemma3(keys: Keys) -> Settings:
    settings = _uniform(keys, "gemma3_text", theta=1e6)
    is_ollamas = "tokenizer.ggml.add_padding_token" in keys.metadata or any(
        keys.get(key) for key in ("mm.tokens_per_image", "vision.block_count", "rope.local.freq_base")
    )
    is_stretched = settings["max_position_embeddings"] >= _GEMMA3_STRETCHED_CONTEXT
    if is_ollamas and is_stretched and keys.get("rope.scaling.type") is None:  # Its runner adds this by itself.
        settings["rope_parameters"] |= {"rope_type": "linear", "factor": 8.0}
    # No key holds this. Only the 27B differs from the size of a head.
    width = settings["hidden_size"] // settings["num_attention_heads"]
    settings["query_pre_attn_scalar"] = width if keys.layers == _GEMMA3_27B_LAYERS else settings["head_dim"]
    settings = _gemma(keys, settings)
    if is_ollamas:  # Its 1B names a cap that no Gemma 3 has, and which its runner passes over.
        settings["final_logit_softcapping"] = None
    return settings


def gemma4(keys: Keys) -> Settings:
    settings = _gemma(keys, _common(keys, "gemma4_text", theta=1e6))
    kinds, local_dim = settings["layer_types"], keys.size("attention.key_length_swa")
    keys.expect("attention.value_length_swa", local_dim)
    keys.expect("rope.dimension_count_swa", local_dim)
    if kinds[-1] != _FULL:
        raise keys.refusal("attention.sliding_window_pattern")
    sizes = zip(kinds, keys.per_layer("attention.head_count_kv"), keys.per_layer("feed_forward_length"), strict=True)
    layers = [
        {"head_dim": settings["head_dim"] if kind == _FULL else local_dim}
        | {"num_key_value_heads": heads, "intermediate_size": units}
        for kind, heads, units in sizes
    ]
    if keys.count("expert_count"):
        settings |= _experts(keys, "num_experts", "top_k_experts") | {"enable_moe_block": True}
        settings["moe_intermediate_size"] = keys.size("expert_feed_forward_length")
    first_full = f"blk.{kinds.index(_FULL)}"
    settings |= layers[0] | {"per_layer_config": {str(number): layer for number, layer in enumerate(layers)}}
    return settings | {
        "attention_k_eq_v": not any(f"{first_full}.{name}.weight" in keys.tensors for name in ("attn_v", "attn_qkv")),
        "num_kv_shared_layers": keys.count("attention.shared_kv_layers"),
        "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": settings["vocab_size"],
    }
