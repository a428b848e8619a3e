"""Phi-3, Phi-3.5 and Phi-4. RoPE may turn a part of each head, and may have other frequencies for long texts."""

from sooner.layers.attention import Attention
from sooner.layers.builder import Builder
from sooner.layers.mlp import Mlp
from sooner.layers.residual import Step, pre_norm
from sooner.layers.rope import stored_rope
from sooner.models.config import Config
from sooner.models.registry import Family, Settings
from sooner.models.transformer import Transformer

DEFAULTS = {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "original_max_position_embeddings": 4096,
    "hidden_act": "silu",
}
_LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [2.0, 3.0, 5.0, 8.0, 13.0, 21.0],
}
SAMPLES: dict[str, Settings] = {
    "window": {"sliding_window": 19},
    "long": {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 70},
}


@Family("Phi-3 and Phi-4", "phi3", DEFAULTS, samples=SAMPLES)
def build(c: Config, b: Builder) -> Transformer:
    stored = stored_rope(c.settings)
    if stored.get("rope_type", stored.get("type")) in ("su", "yarn"):  # LongRoPE's earlier names
        c = c.replace(rope_scaling=stored | {"rope_type": "longrope"})
    return Transformer(c, b, layer)


def layer(c: Config, b: Builder, index: int) -> list[Step]:
    attention = Attention(b / "self_attn", c.heads, c.rope(may_be_partial=True), c.window())
    return pre_norm(b, attention, Mlp(b / "mlp", c.intermediate_size, c.gate()))
