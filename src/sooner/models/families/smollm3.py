"""SmolLM3, in which every few layers have no RoPE."""

from sooner.layers.attention import Attention
from sooner.layers.builder import Builder
from sooner.layers.mlp import Mlp
from sooner.layers.residual import Step, pre_norm
from sooner.models.config import Config
from sooner.models.registry import Family
from sooner.models.transformer import Transformer

DEFAULTS = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "no_rope_layer_interval": 4,
    "tie_word_embeddings": True,
    "hidden_act": "silu",
}
SAMPLES = {"window without RoPE": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 19}}


@Family("SmolLM3", "smollm3", DEFAULTS, samples=SAMPLES)
def build(c: Config, b: Builder) -> Transformer:
    return Transformer(c, b, layer)


def layer(c: Config, b: Builder, index: int) -> list[Step]:
    has_rope = c.for_layer("no_rope_layers", index)  # Despite its name, it holds 1 for the layers with RoPE.
    if has_rope is None:
        has_rope = (index + 1) % c.size("no_rope_layer_interval") > 0
    window = c.window(c.layer_type(index, is_other=c.flag("use_sliding_window") and not has_rope))
    rope = c.rope() if has_rope else None
    attention = Attention(b / "self_attn", c.heads, rope, window, bias=c.flag("attention_bias"))
    return pre_norm(b, attention, Mlp(b / "mlp", c.intermediate_size, c.gate(), bias=c.flag("mlp_bias")))
