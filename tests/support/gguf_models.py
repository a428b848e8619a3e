"""Converts a tiny model to GGUF as llama.cpp does. The tensors' names come from the `gguf` package's tables."""

import json
import math
import re

import gguf
import safetensors.torch
import torch
from transformers.convert_slow_tokenizer import bytes_to_unicode

from support.gguf_files import quantised, write_gguf
from support.tiny import CHAT_TEMPLATE, EOS_TOKEN_ID, SPECIAL_TOKENS

ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), "llama"),
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), "gemma4"),
    **{name: name for name in ("granite", "granitemoe", "lfm2", "phi3", "qwen2", "qwen3", "smollm3")},
    **dict.fromkeys(("qwen4_text", "qwen4_moe_text", "qwen4_exp_text"), "qwen4exp"),
    "gemma3_text": "gemma3",
    "gpt_oss": "gpt-oss",
    "ministral3": "mistral3",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
}
FIXED = {
    "qwen4_text": {"output_gate_type": "sigmoid"},
    **{name: {"output_gate_type": "sigmoid", "norm_topk_prob": True} for name in ("qwen4_moe_text", "qwen4_exp_text")},
    "gemma3_text": {"query_pre_attn_scalar": 24, "sliding_window_pattern": 6, "num_hidden_layers": 6},
    "gpt_oss": {"swiglu_limit": 7.0},
    "lfm2": {"conv_bias": False},
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False},
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": []},
    "smollm3": {"use_sliding_window": False, "sliding_window": None},
}
"""Settings that the converter does not write, at the values that llama.cpp assumes."""
TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": [letter for _, letter in sorted(bytes_to_unicode().items())] + SPECIAL_TOKENS,
    "tokenizer.ggml.token_type": [1] * 256 + [3] * len(SPECIAL_TOKENS),
    "tokenizer.ggml.merges": [],
    "tokenizer.ggml.eos_token_id": EOS_TOKEN_ID,
    "tokenizer.ggml.add_bos_token": False,
    "tokenizer.chat_template": CHAT_TEMPLATE,
}
_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "norm_eps": "attention.layer_norm_rms_epsilon",
    "head_dim": "attention.key_length",
    "sliding_window": "attention.sliding_window",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "conv_L_cache": "shortconv.l_cache",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "hc_count": "hyper_connection.count",
    "hc_lowrank": "hyper_connection.low_rank",
    "indexer_n_heads": "attention.indexer.head_count",
    "indexer_head_dim": "attention.indexer.key_length",
    "indexer_budget": "attention.indexer.top_k",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
}
_YARN_KEYS = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow", "truncate": "yarn_truncate"}
_YARN_KEYS |= {"mscale_all_dim": "yarn_log_multiplier", "factor": "factor"}
_MERGED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
_MERGED |= {f"hc_{one}_down_inject": (f"hc_{one}_down", f"hc_{one}_inject") for one in ("attn", "ffn")}
_QWEN4_NAMES = {
    "hc_norm": "norm",
    r"^model\.layers": "blk",
    r"^model\.hyper_connection_mixer\.": "output_hc_",
    r"attn_hyper_connection\.": "hc_attn_",
    r"mlp_hyper_connection\.": "hc_ffn_",
    r"input_mix_weight_|block_|(?<=inject)_weight|self_attn\.|layer(?=norm)": "",
    r"ple\.(\w+?)(_proj)?\.": r"ple_\1.",
}
"""The package does not know this architecture."""
_MTP = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}


def convert(folder):
    """The metadata and the tensors, to be changed or given to `save`."""
    config = json.loads((folder / "config.json").read_text())
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    architecture = ARCHITECTURES[config["model_type"]]
    keys, tensors = _settings(architecture, config, stored)
    known_as = architecture
    if architecture == "qwen4exp":
        keys |= _take_qwen4(config, stored, tensors)
        known_as = "qwen35moe" if "num_experts" in config else "qwen35"
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == known_as)
    table = gguf.get_tensor_name_map(number, keys["block_count"])
    for name, tensor in _stack_experts(stored).items():
        for own, part in _change(architecture, config, name, tensor.float()):
            tensors[table.get_name(own, (".weight", ".bias")) or own] = part
    for layer in range(keys["block_count"]) if architecture in ("qwen35", "qwen4exp") else ():
        for merged, parts in _MERGED.items():
            if (names := [f"blk.{layer}.{part}.weight" for part in parts])[0] in tensors:
                tensors[f"blk.{layer}.{merged}.weight"] = torch.cat([*map(tensors.pop, names)])
    metadata = {"general.architecture": architecture} | {f"{architecture}.{key}": one for key, one in keys.items()}
    return metadata | TOKENIZER, {name: tensor.numpy() for name, tensor in tensors.items()}


def save(path, metadata, tensors, types=(), **options):
    """Matrices take turns at the `types`, where their rows are whole blocks."""
    tensors = dict(tensors)
    matrices = [
        name for name, one in tensors.items() if one.ndim > 1 and one.shape[-1] % 32 == 0 and "bias" not in name
    ]
    for number, name in enumerate(matrices if types else ()):
        if "ffn_gate_inp" not in name:
            tensors[name] = quantised(tensors[name], types[number % len(types)])
    return write_gguf(path, metadata, tensors, **options)


def _settings(architecture, config, stored):
    keys = {key: config[name] for name, key in _KEYS.items() if config.get(name) is not None}
    ropes, kinds = config["rope_parameters"], config.get("layer_types", [])
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    if "sliding_attention" in ropes:
        keys["rope.freq_base_swa"] = float(ropes["sliding_attention"]["rope_theta"])
    if architecture == "gemma4":
        layers = [config | config["per_layer_config"].get(str(number), {}) for number in range(len(kinds))]
        first_shared = len(kinds) - config["num_kv_shared_layers"] * config["use_double_wide_mlp"]
        keys["feed_forward_length"] = [config["intermediate_size"] << (at >= first_shared) for at in range(len(kinds))]
        keys["attention.head_count_kv"] = [layer["num_key_value_heads"] for layer in layers]
        keys["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in kinds]
        keys["attention.key_length_swa"], head_dim = head_dim, layers[-1]["head_dim"]
        keys["attention.key_length"] = head_dim
    elif architecture == "lfm2":
        keys["attention.head_count_kv"] = [config["num_key_value_heads"] * (kind != "conv") for kind in kinds]
        keys["feed_forward_length"] = len(stored["model.layers.0.feed_forward.w1.weight"])
    elif architecture == "smollm3":
        keys["attention.rope_pattern"] = [*map(bool, config["no_rope_layers"])]
    elif "linear_num_key_heads" in config:
        heads = int("mtp.fc.weight" in stored)
        keys |= {"block_count": len(kinds) + heads} | ({"nextn_predict_layers": heads} if heads else {})
        keys["attention.recurrent_layers"] = [kind == "linear_attention" for kind in kinds] + [False] * heads
        keys["ssm.inner_size"] = config["linear_value_head_dim"] * config["linear_num_value_heads"]
    rope_keys, tensors = _rope(config, ropes.get("full_attention", ropes), head_dim)
    return keys | rope_keys, tensors


def _take_qwen4(config, stored, tensors):
    """Moves what Qwen3.5 lacks from `stored` to `tensors`, or to the keys that it returns."""
    ratios = [config["indexer_compress_ratio"] * (kind != "linear_attention") for kind in config["layer_types"]]
    keys = {"attention.compress_ratios": ratios}
    for layer in config.get("ple_layer_ids") or ():
        module = f"model.layers.{layer - 1}.ple.ple_embedding."
        shards = [stored.pop(f"{module}ngram_embedding.shard_{at}.weight") for at in range(config["split_ngram_parts"])]
        tensors["per_layer_token_embd.weight"] = torch.cat(shards)
        keys |= {"ple.layers": [layer - 1], "embedding_length_per_layer_input": shards[0].shape[1]}
        keys |= {f"ple.{name}": config[name] for name in ("ngram_size", "heads_per_ngram", "eos_token_id")}
        keys["ple.conv_kernel"] = config["ple_conv_kernel_size"]
        for name in ("layer_multipliers", "ngram_heads_offsets", "ngram_heads_vocab_sizes"):
            keys[f"ple.{name.replace('ngram_heads', 'head')}"] = stored.pop(module + name).tolist()
    for name in [name for name in stored if re.search(r"hyper_connection|\.indexer\.|\.ple\.", name)]:
        tensor = stored.pop(name).squeeze() + ("norm" in name)
        for pattern, replacement in _QWEN4_NAMES.items():
            name = re.sub(pattern, replacement, name)
        if "index_qk" in name:
            parts = tensor.tensor_split([-config["indexer_head_dim"]])
            tensors |= {name.replace("index_qk", one): part for one, part in zip("qk", parts, strict=True)}
        else:
            tensors[name] = tensor
    return keys


def _rope(config, rope, head_dim):
    turned, kind = int(head_dim * rope.get("partial_rotary_factor", 1)), rope["rope_type"]
    keys, tensors = {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": turned}, {}
    original = config.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings")
    if original and kind != "llama3":
        keys["rope.scaling.original_context_length"] = original
    if kind in ("linear", "yarn"):
        keys |= {f"rope.scaling.{key}": rope[name] for name, key in _YARN_KEYS.items() if name in rope}
        keys["rope.scaling.type"] = kind
    elif kind == "longrope":
        stretch = config["max_position_embeddings"] / original
        keys["rope.scaling.attn_factor"] = math.sqrt(1 + math.log(stretch) / math.log(original))
        tensors = {f"rope_factors_{one}.weight": torch.tensor(rope[f"{one}_factor"]) for one in ("long", "short")}
    elif kind == "proportional":
        keys["rope.dimension_count"] = head_dim
        tensors["rope_freqs.weight"] = torch.where(torch.arange(0, head_dim, 2) < turned, 1.0, 1e30)
    elif kind == "llama3":
        turns = original / (2 * math.pi * rope["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim))
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
        tensors["rope_freqs.weight"] = 1 / (kept + (1 - kept) / rope["factor"])
    if "llama_4_scaling_beta" in rope:
        keys["attention.temperature_scale"] = rope["llama_4_scaling_beta"]
    return keys, tensors


def _stack_experts(stored):
    stacks = {}
    for name in sorted(stored, key=lambda name: (len(name), name)):
        stacks.setdefault(re.sub(r"experts\.\d+\.", "experts.", name), []).append(name)
    return {
        name: stored[name] if name in stored else torch.stack([stored[one] for one in parts])
        for name, parts in stacks.items()
    }


def _change(architecture, config, name, tensor):
    layers = config["num_hidden_layers"]
    name = name.replace("model.language_model.", "model.").replace("mtp.layers.0", f"model.layers.{layers}")
    name = re.sub(r"^mtp\.(\w+)", lambda found: f"blk.{layers}.nextn.{_MTP[found[1]]}", name)
    name = re.sub(r"model\.(layers\.\d+)\.block_sparse_moe(\.experts\.w\d)", r"\1.feed_forward\2", name)
    name = re.sub(r"(sinks|layer_scalar|_proj)$", r"\1.weight", name).replace("_proj_bias", "_proj.bias")
    name = re.sub(r"model\.layers\.(\d+)\.router\.scale", r"blk.\1.ffn_gate_inp.scale", name)
    name = re.sub(r"model\.layers\.(\d+)\.router\.per_expert_scale", r"blk.\1.ffn_down_exps.scale", name)
    name = name.replace("block_sparse_moe.input_linear", "mlp.experts.gate_up_proj")
    if architecture in ("llama", "granite", "granitemoe", "mistral3", "smollm3") and re.search(r"\.[qk]_proj", name):
        heads = config["num_attention_heads" if ".q_proj" in name else "num_key_value_heads"]
        tensor = tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    is_recurrent = "linear_num_key_heads" in config
    if (is_recurrent or architecture == "gemma3") and name.endswith("norm.weight") and "linear_attn" not in name:
        tensor = tensor + 1
    if re.search(r"conv1d|conv\.conv\.weight", name):
        tensor = tensor.squeeze()
    if "linear_attn" in name and ".norm." not in name:
        tensor = _tile_value_heads(config, name, -tensor.exp() if name.endswith("A_log") else tensor)
    if architecture == "gpt-oss" and "experts" in name and tensor.ndim == 3:
        tensor = tensor.mT
    if "experts.gate_up_proj" in name and architecture != "gemma4":
        halves = (tensor[:, ::2], tensor[:, 1::2]) if architecture == "gpt-oss" else tensor.chunk(2, 1)
        return zip((name.replace("gate_up", "gate"), name.replace("gate_up", "up")), halves, strict=True)
    return [(name.replace(".dt_bias", ".dt_proj.bias"), tensor)]


def _tile_value_heads(config, name, tensor):
    keys, values, axis = config["linear_num_key_heads"], config["linear_num_value_heads"], int("out_proj" in name)
    unchanged = 2 * keys * config["linear_key_head_dim"] * ("qkv" in name or "conv1d" in name)
    before, heads = tensor.tensor_split([unchanged], axis)
    tiled = heads.unflatten(axis, (keys, values // keys, -1)).transpose(axis, axis + 1).flatten(axis, axis + 2)
    return torch.cat([before, tiled], axis)
