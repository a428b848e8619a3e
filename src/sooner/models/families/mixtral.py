"""Mixtral: Mistral with a mixture of experts in each layer."""

from sooner.layers.attention import Attention
from sooner.layers.builder import Builder
from sooner.layers.experts import Experts
from sooner.layers.residual import Step, pre_norm
from sooner.models.config import Config
from sooner.models.registry import Family
from sooner.models.transformer import Transformer

DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "num_key_value_heads": 8,
    "rope_theta": 1e6,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "hidden_act": "silu",
}
RENAMES = {".block_sparse_moe.": ".mlp.", ".w1.": ".gate_proj.", ".w3.": ".up_proj.", ".w2.": ".down_proj."}
SAMPLES = {"window": {"sliding_window": 19, "num_local_experts": 5}}


@Family("Mixtral", "mixtral", DEFAULTS, renames=RENAMES, samples=SAMPLES)
def build(c: Config, b: Builder) -> Transformer:
    return Transformer(c, b, layer)


def layer(c: Config, b: Builder, index: int) -> list[Step]:
    attention = Attention(b / "self_attn", c.heads, c.rope(), c.window())
    mixture = c.mixture("num_local_experts", "num_experts_per_tok", "intermediate_size")
    return pre_norm(b, attention, Experts(b / "mlp", mixture, c.gate(), router="gate"))
