"""LFM2 and LFM2.5, most of whose layers mix tokens with a short, gated convolution in place of attention."""

from sooner.backends.base import PRODUCT, SILU, Convolution, ConvolutionShape, Norm, Value
from sooner.errors import OptionError
from sooner.layers.attention import Attention
from sooner.layers.builder import Builder, shifted
from sooner.layers.forward import Forward
from sooner.layers.mlp import Mlp
from sooner.layers.residual import AddingBranch, Branch, Step, pre_norm
from sooner.models.config import FULL, Config
from sooner.models.registry import Family, Settings
from sooner.models.transformer import Transformer

DEFAULTS = {
    "vocab_size": 65536,
    "hidden_size": 2560,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 256,
}
ALIASES = {"norm_eps": "rms_norm_eps", "tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"}
RENAMES = {
    ".embedding_norm.": ".norm.",
    ".operator_norm.": ".input_layernorm.",
    ".ffn_norm.": ".post_attention_layernorm.",
    ".self_attn.out_proj.": ".self_attn.o_proj.",
    ".q_layernorm.": ".q_norm.",
    ".k_layernorm.": ".k_norm.",
    ".w1.": ".gate_proj.",
    ".w3.": ".up_proj.",
    ".w2.": ".down_proj.",
}
SAMPLES: dict[str, Settings] = {
    "biases": {"num_hidden_layers": 3, "full_attn_idxs": [1], "conv_bias": True, "block_multiple_of": 24},
}


@Family("LFM2", "lfm2", DEFAULTS, aliases=ALIASES, renames=RENAMES, samples=SAMPLES)
def build(c: Config, b: Builder) -> Transformer:
    if not isinstance(c.get("full_attn_idxs"), list | None):
        raise OptionError("full_attn_idxs must list the numbers of layers")
    return Transformer(c, b, layer)


def layer(c: Config, b: Builder, index: int) -> list[Step]:
    attending = c.get("full_attn_idxs")
    mixer: Branch
    if c.layer_type(index, is_other=attending is not None and index not in attending, other="conv") == FULL:
        mixer = Attention(b / "self_attn", c.heads, c.rope(), qk_norm=True)
    else:
        mixer = ShortConvolution(b / "conv", c.taps("conv_L_cache"), bias=c.flag("conv_bias"))
    units = c.intermediate_size
    if c.flag("block_auto_adjust_ff_dim"):
        units = 2 * units // 3
        if c.get("block_ffn_dim_multiplier") is not None:
            units = int(units * c.number("block_ffn_dim_multiplier"))
            units += -units % c.size("block_multiple_of")
    return pre_norm(b, mixer, Mlp(b / "feed_forward", max(units, 1), SILU))


class ShortConvolution(AddingBranch):
    """The projection gives B, C and x, and the result is C * convolution(B * x). The ranks share the channels."""

    writes_cache = True

    def __init__(self, b: Builder, taps: int, *, bias: bool) -> None:
        width, own = b.hidden_size, b.shard.units(b.hidden_size)
        self.inputs = b.matrix({"in_proj": (3 * width, own, shifted(own, 2 * width))}, gate=PRODUCT, has_bias=bias)
        self.gates = b.matrix({"in_proj": (3 * width, shifted(own, width))}, has_bias=bias)
        self.output = b.matrix({"out_proj": width}, (width, own), has_bias=bias)
        weights = b.tensor("conv.weight", width, 1, taps)[own.start : own.stop, 0]
        biases = b.tensor("conv.bias", width)[own.start : own.stop] if bias else None
        self.convolution = Convolution(b.state(ConvolutionShape(len(own), taps)), weights, biases)

    def __call__(self, forward: Forward[Value], x: Value, norm: Norm | None, residual: Value | None = None) -> Value:
        ops = forward.ops
        mixed = ops.convolve(ops.linear(x, self.inputs, norm), self.convolution)
        return forward.project(ops.multiply(ops.linear(x, self.gates, norm), mixed, PRODUCT), self.output, residual)
