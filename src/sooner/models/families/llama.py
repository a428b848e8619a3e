"""Llama, and the many models that have its shape, such as SmolLM2."""

from sooner.layers.attention import Attention
from sooner.layers.builder import Builder
from sooner.layers.mlp import Mlp
from sooner.layers.residual import Step, pre_norm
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
SAMPLES = {"biases": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}}


@Family("Llama", "llama", DEFAULTS, samples=SAMPLES)
def build(c: Config, b: Builder) -> Transformer:
    return Transformer(c, b, layer)


def layer(c: Config, b: Builder, index: int) -> list[Step]:
    attention = Attention(b / "self_attn", c.heads, c.rope(), bias=c.flag("attention_bias"))
    return pre_norm(b, attention, Mlp(b / "mlp", c.intermediate_size, c.gate(), bias=c.flag("mlp_bias")))
