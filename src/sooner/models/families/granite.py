"""Granite, dense or with experts: Llama with multipliers on the embedding, the scores, the branches and the logits."""

from collections.abc import Callable

from sooner.layers.attention import Attention
from sooner.layers.builder import Builder
from sooner.layers.experts import Experts
from sooner.layers.mlp import Mlp
from sooner.layers.residual import Branch, Step, pre_norm
from sooner.models.config import Config
from sooner.models.registry import Family
from sooner.models.transformer import Transformer

DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
}
MOE_DEFAULTS = DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}
MOE_RENAMES = {
    "input_linear.weight": "experts.gate_up_proj",
    "output_linear.weight": "experts.down_proj",
    "router.layer.": "router.",
}
_LARGE = {"embedding_multiplier": 12.0, "attention_multiplier": 0.4, "residual_multiplier": 3.0, "logits_scaling": 0.6}
SAMPLES = {"multipliers": _LARGE | {"attention_bias": True}}


@Family("Granite", "granite", DEFAULTS, samples=SAMPLES)
def build_dense(c: Config, b: Builder) -> Transformer:
    return granite(c, b, lambda c, b: Mlp(b / "mlp", c.intermediate_size, c.gate(), bias=c.flag("mlp_bias")))


@Family("Granite MoE", "granitemoe", MOE_DEFAULTS, renames=MOE_RENAMES, samples=SAMPLES)
def build_experts(c: Config, b: Builder) -> Transformer:
    mixture = c.mixture("num_local_experts", "num_experts_per_tok", "intermediate_size")
    return granite(c, b, lambda c, b: Experts(b / "block_sparse_moe", mixture, c.gate(), router="router"))


def granite(c: Config, b: Builder, feed_forward: Callable[[Config, Builder], Branch]) -> Transformer:
    def layer(c: Config, b: Builder, index: int) -> list[Step]:
        scale = c.number("attention_multiplier", 1)
        attention = Attention(b / "self_attn", c.heads, c.rope(), bias=c.flag("attention_bias"), scale=scale)
        return pre_norm(b, attention, feed_forward(c, b), c.number("residual_multiplier", 1))

    embedding_factor, logit_factor = c.number("embedding_multiplier", 1), 1 / c.number("logits_scaling", 1)
    return Transformer(c, b, layer, embedding_factor=embedding_factor, logit_factor=logit_factor)
