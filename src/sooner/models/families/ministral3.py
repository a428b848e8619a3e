"""Ministral 3, whose attention sharpens each time that the text passes a multiple of its original context."""

import math
from typing import Any

from sooner.arithmetic import log
from sooner.checks import check_number
from sooner.layers.attention import Attention
from sooner.layers.builder import Builder
from sooner.layers.mlp import Mlp
from sooner.layers.residual import Step, pre_norm
from sooner.layers.rope import stored_rope
from sooner.models.config import Config
from sooner.models.registry import Family
from sooner.models.transformer import Transformer

DEFAULTS: dict[str, Any] = {
    "vocab_size": 131072,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 34,
    "num_attention_heads": 32,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "hidden_act": "silu",
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}
_EARLY_GROWTH = {"original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.7}
SAMPLES = {"growing scores": {"head_dim": 16, "rope_parameters": DEFAULTS["rope_parameters"] | _EARLY_GROWTH}}


@Family("Ministral 3", "ministral3", DEFAULTS, wrappers=("mistral3",), samples=SAMPLES)
def build(c: Config, b: Builder) -> Transformer:
    stored = Config(stored_rope(c.settings))
    growth = check_number("llama_4_scaling_beta", stored.get("llama_4_scaling_beta"), 0)
    period = stored.size("original_max_position_embeddings")
    scales = [
        (1 + growth * log(1 + passed)) / math.sqrt(c.heads.size) for passed in range(c.max_positions // period + 1)
    ]

    def layer(c: Config, b: Builder, index: int) -> list[Step]:
        attention = Attention(b / "self_attn", c.heads, c.rope(), c.window(), scale=scales, scale_period=period)
        return pre_norm(b, attention, Mlp(b / "mlp", c.intermediate_size, c.gate()))

    return Transformer(c, b, layer)
