"""Gemma 3: norms around each branch that multiply by 1 + w, and five layers with a window for each without."""

import math
from dataclasses import replace

from sooner.layers.attention import Attention
from sooner.layers.builder import Builder
from sooner.layers.mlp import Mlp
from sooner.layers.residual import Step, sandwich_norm
from sooner.layers.rope import stored_rope
from sooner.models.config import SLIDING, Config
from sooner.models.registry import Family
from sooner.models.transformer import Transformer

DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
SAMPLES = {
    "capped": {
        "head_dim": 24,
        "query_pre_attn_scalar": 40,
        "sliding_window": 19,
        "sliding_window_pattern": 2,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "final_logit_softcapping": 2.0,
    }
}


@Family("Gemma 3", "gemma3_text", DEFAULTS, wrappers=("gemma3",), samples=SAMPLES)
def build(c: Config, b: Builder) -> Transformer:
    c.refuse("use_bidirectional_attention")
    c.refuse("attn_logit_softcapping")
    cap = c.get("final_logit_softcapping") and c.number("final_logit_softcapping")
    return Transformer(c, replace(b, norm_offset=1), layer, embedding_factor=math.sqrt(c.hidden_size), logit_cap=cap)


def layer(c: Config, b: Builder, index: int) -> list[Step]:
    kind = c.layer_type(index, is_other=(index + 1) % c.size("sliding_window_pattern") > 0)
    if kind == SLIDING:  # Older files give one scaling, which is for the full layers alone.
        c = c.replace(rope_scaling=None, rope_theta=c.get("rope_local_base_freq"))
    attention = Attention(
        b / "self_attn",
        c.heads,
        c.rope(kind if kind in stored_rope(c.settings) else None),
        c.window(kind),
        bias=c.flag("attention_bias"),
        qk_norm=True,
        scale=1 / math.sqrt(c.number("query_pre_attn_scalar")),
    )
    return sandwich_norm(b, attention, Mlp(b / "mlp", c.intermediate_size, c.gate("hidden_activation")))
