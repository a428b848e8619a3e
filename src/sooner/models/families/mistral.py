"""Mistral, whose layers may see only a window of the text."""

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
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "num_key_value_heads": 8,
    "sliding_window": 4096,
    "hidden_act": "silu",
}
SAMPLES = {"window": {"sliding_window": 19}}


@Family("Mistral", "mistral", DEFAULTS, wrappers=("mistral3",), samples=SAMPLES)
def build(c: Config, b: Builder) -> Transformer:
    return Transformer(c, b, layer)


def layer(c: Config, b: Builder, index: int) -> list[Step]:
    attention = Attention(b / "self_attn", c.heads, c.rope(), c.window(c.layer_type(index, is_other=True)))
    return pre_norm(b, attention, Mlp(b / "mlp", c.intermediate_size, c.gate()))
