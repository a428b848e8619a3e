"""What llama.cpp's converter makes of each family. Where a tensor has a second name, that is Ollama's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from sooner.weights.gguf import settings
from sooner.weights.gguf.keys import Keys


@dataclass(frozen=True)
class Dialect:
    read: Callable[[Keys], settings.Settings]
    """Gives config.json."""
    names: Mapping[str, str] = field(default_factory=dict)
    """Its modules, where they differ from `names.MODULES`."""
    pairs_neighbours: bool = False
    """Whether the rows of queries and keys are reordered, for RoPE on adjacent pairs."""
    adds_one: bool = False
    """Whether norms hold the 1 of their 1 + w."""


def _experts_in(module: str, router: str) -> dict[str, str]:
    experts = {f"ffn_{part}_exps": f"{module}experts.{{}}.{part}_proj" for part in ("gate", "up", "down")}
    return experts | {"ffn_gate_inp": module + router}


def _mixer_in(stored: str, module: str) -> dict[str, str]:
    parts = {"norm": "hc_norm", "inject": "block_inject_weight"}
    parts |= {part: f"input_mix_weight_{part}" for part in ("down", "up")}
    return {f"{stored}_{part}": f"{module}.{name}" for part, name in parts.items()}


NGRAM_TABLE = "model.ngram_embedding"
"""Until its layer is known."""
_MIXTURE = _experts_in("mlp.", "gate")
_GEMMA = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA4 = {
    **_GEMMA,
    **_experts_in("", "router.proj"),
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_inp.per_expert_scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "layer_output_scale.weight": "layer_scalar",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_GPT_OSS = _experts_in("mlp.", "router") | {"attn_out": "self_attn.o_proj"}
_GPT_OSS |= dict.fromkeys(("attn_sinks.weight", "attn_sinks"), "self_attn.sinks")
_LFM2 = {
    **{f"ffn_{part}": f"feed_forward.{part}_proj" for part in ("gate", "up", "down")},
    **{f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")},
    "token_embd_norm": "model.norm",
}
_QWEN3_5 = {
    **_MIXTURE,
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_dt": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_QWEN4 = {
    **_QWEN3_5,
    **_mixer_in("hc_attn", "attn_hyper_connection"),
    **_mixer_in("hc_ffn", "mlp_hyper_connection"),
    **_mixer_in("output_hc", "model.hyper_connection_mixer"),
    **_mixer_in("nextn.hc_head", "mtp.hyper_connection_mixer"),
    **{f"indexer.{part}_proj": f"self_attn.indexer.{part}_proj" for part in "qk"},
    **{f"indexer.{part}_norm": f"self_attn.indexer.{part}_layernorm" for part in "qk"},
    **{f"ple_{part}": f"ple.{part}_proj" for part in ("key", "value")},
    **{f"ple_{part}": f"ple.{part}" for part in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    "per_layer_token_embd": NGRAM_TABLE,
}
_GRANITE = Dialect(settings.granite, _experts_in("block_sparse_moe.", "router"), pairs_neighbours=True)

DIALECTS = {
    "gemma3": Dialect(settings.gemma3, _GEMMA, adds_one=True),
    "gemma4": Dialect(settings.gemma4, _GEMMA4),
    "gpt-oss": Dialect(settings.gpt_oss, _GPT_OSS),
    "gptoss": Dialect(settings.gpt_oss, _GPT_OSS),
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "lfm2": Dialect(settings.lfm2, _LFM2),
    "llama": Dialect(settings.llama, _MIXTURE, pairs_neighbours=True),
    "mistral3": Dialect(settings.mistral3, pairs_neighbours=True),
    "phi3": Dialect(settings.phi3),
    "qwen2": Dialect(settings.qwen2),
    "qwen3": Dialect(settings.qwen3),
    "qwen3moe": Dialect(settings.qwen3_moe, _MIXTURE),
    "qwen35": Dialect(settings.qwen3_5, _QWEN3_5, adds_one=True),
    "qwen35moe": Dialect(settings.qwen3_5, _QWEN3_5, adds_one=True),
    "qwen4exp": Dialect(settings.qwen4, _QWEN4, adds_one=True),
    "smollm3": Dialect(settings.smollm3, pairs_neighbours=True),
}
"""By `general.architecture`."""
