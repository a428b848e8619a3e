"""Qwen2, which has biases on queries, keys and values, and Qwen3, which has norms on queries and keys instead."""

from functools import partial
from typing import Any

from sooner.layers.attention import Attention
from sooner.layers.builder import Builder
from sooner.layers.mlp import Mlp
from sooner.layers.residual import Step, pre_norm
from sooner.models.config import FULL, Config
from sooner.models.registry import Family
from sooner.models.transformer import Transformer

DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "hidden_act": "silu",
}
WINDOWS = {"use_sliding_window": True, "sliding_window": 19, "max_window_layers": 1}


@Family("Qwen2", "qwen2", DEFAULTS, samples={"upper windows": WINDOWS})
def build_qwen2(c: Config, b: Builder) -> Transformer:
    return Transformer(c, b, partial(layer, bias=True, output_bias=False))


@Family("Qwen3", "qwen3", DEFAULTS | {"head_dim": 128}, samples={"biases": {"attention_bias": True, "head_dim": 20}})
def build_qwen3(c: Config, b: Builder) -> Transformer:
    return Transformer(c, b, partial(layer, bias=c.flag("attention_bias"), qk_norm=True))


def layer(c: Config, b: Builder, index: int, **features: Any) -> list[Step]:
    kind = c.layer_type(index, is_other=index >= c.count("max_window_layers")) if c.flag("use_sliding_window") else FULL
    attention = Attention(b / "self_attn", c.heads, c.rope(), c.window(kind), **features)
    return pre_norm(b, attention, Mlp(b / "mlp", c.intermediate_size, c.gate()))
