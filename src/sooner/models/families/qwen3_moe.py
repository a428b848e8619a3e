"""Qwen3 with a mixture of experts, in every layer or in some."""

from sooner.errors import OptionError
from sooner.layers.attention import Attention
from sooner.layers.builder import Builder
from sooner.layers.experts import Experts
from sooner.layers.mlp import Mlp
from sooner.layers.residual import Step, pre_norm
from sooner.models.config import Config
from sooner.models.registry import Family, Settings
from sooner.models.transformer import Transformer

DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "decoder_sparse_step": 1,
    "hidden_act": "silu",
}
_FEW = {"num_experts": 19, "num_experts_per_tok": 3, "moe_intermediate_size": 72}
SAMPLES: dict[str, Settings] = {
    "renormalised": _FEW | {"norm_topk_prob": True},
    "one dense layer": _FEW | {"mlp_only_layers": [0]},
}


@Family("Qwen3-MoE", "qwen3_moe", DEFAULTS, samples=SAMPLES)
def build(c: Config, b: Builder) -> Transformer:
    if not isinstance(c.get("mlp_only_layers"), list | None):
        raise OptionError("mlp_only_layers must list the numbers of layers")
    return Transformer(c, b, layer)


def layer(c: Config, b: Builder, index: int) -> list[Step]:
    window = c.window() if c.flag("use_sliding_window") else 0
    attention = Attention(b / "self_attn", c.heads, c.rope(), window, bias=c.flag("attention_bias"), qk_norm=True)
    count = "num_experts" if c.get("num_local_experts") is None else "num_local_experts"
    is_dense = index in (c.get("mlp_only_layers") or ()) or (index + 1) % c.size("decoder_sparse_step")
    if is_dense or not c.count(count):
        return pre_norm(b, attention, Mlp(b / "mlp", c.intermediate_size, c.gate()))
    mixture = c.mixture(count, "num_experts_per_tok", "moe_intermediate_size")
    experts = Experts(b / "mlp", mixture, c.gate(), router="gate", renormalises=c.flag("norm_topk_prob"))
    return pre_norm(b, attention, experts)
