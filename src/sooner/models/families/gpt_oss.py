"""gpt-oss: experts with a clamped gate, attention with sinks, and a short window in every other layer."""

from sooner.backends.base import Gate
from sooner.layers.attention import Attention
from sooner.layers.builder import Builder
from sooner.layers.experts import Experts
from sooner.layers.residual import Step, pre_norm
from sooner.models.config import Config
from sooner.models.registry import Family
from sooner.models.transformer import Transformer

DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
    "rope_theta": 150000.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}
SAMPLES = {"low limit": {"head_dim": 16, "sliding_window": 19, "num_local_experts": 7, "swiglu_limit": 1.5}}


@Family("gpt-oss", "gpt_oss", DEFAULTS, samples=SAMPLES)
def build(c: Config, b: Builder) -> Transformer:
    return Transformer(c, b, layer)


def layer(c: Config, b: Builder, index: int) -> list[Step]:
    window = c.window(c.layer_type(index, is_other=index % 2 == 0))
    attention = Attention(b / "self_attn", c.heads, c.rope(), window, bias=c.flag("attention_bias"), sinks=True)
    mixture = c.mixture("num_local_experts", "num_experts_per_tok", "intermediate_size")
    gate = Gate("clamped_silu", c.number("swiglu_alpha"), c.number("swiglu_limit"))
    return pre_norm(b, attention, Experts(b / "mlp", mixture, gate, router="router", bias=True, is_interleaved=True))
