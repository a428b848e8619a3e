"""Qwen3.5, 3.6 and 3.8: three layers of Gated DeltaNet for each of gated attention, and a head for drafting.

Norms multiply by 1 + w. With experts, each layer has one more that every token goes through.
"""

from dataclasses import replace

from sooner.backends.base import SILU, Norm, Value
from sooner.layers.attention import Attention
from sooner.layers.builder import Builder
from sooner.layers.delta_net import DeltaNet
from sooner.layers.experts import Experts
from sooner.layers.forward import Forward
from sooner.layers.mlp import Mlp
from sooner.layers.mtp import MtpHead
from sooner.layers.residual import AddingBranch, Branch, Step, pre_norm
from sooner.models.config import FULL, Config
from sooner.models.registry import Family, Settings
from sooner.models.transformer import Transformer

LINEAR = "linear_attention"
_BOTH = {
    "vocab_size": 248320,
    "num_attention_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
DENSE = _BOTH | {"hidden_size": 4096, "num_hidden_layers": 32, "num_key_value_heads": 4, "intermediate_size": 12288}
MOE = _BOTH | {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts": 256}
MOE |= {"num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
_TINY = {"head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 20}
_TINY_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
SAMPLES: dict[str, Settings] = {
    "dense": _TINY | {"num_hidden_layers": 4, "full_attention_interval": 3, "linear_value_head_dim": 40},
}
MOE_SAMPLES: dict[str, Settings] = {
    "experts": {**_TINY, **_TINY_EXPERTS, "layer_types": [LINEAR, FULL], "linear_value_head_dim": 16},
}


@Family("Qwen3.5", "qwen3_5_text", DENSE, wrappers=("qwen3_5",), samples=SAMPLES)
@Family("Qwen3.5 MoE", "qwen3_5_moe_text", MOE, wrappers=("qwen3_5_moe",), samples=MOE_SAMPLES)
def build(c: Config, b: Builder) -> Transformer:
    def mtp(b: Builder) -> MtpHead:
        b = replace(b, norm_offset=1) / "mtp"
        return MtpHead(b, block(c, b / "layers.0", FULL))

    return Transformer(c, replace(b, norm_offset=1), layer, mtp=mtp)


def layer(c: Config, b: Builder, index: int) -> list[Step]:
    return block(c, b, layer_kind(c, index))


def layer_kind(c: Config, index: int) -> str:
    return c.layer_type(index, is_other=(index + 1) % c.size("full_attention_interval") > 0, other=LINEAR)


def block(c: Config, b: Builder, kind: str) -> list[Step]:
    mixer: Branch
    if kind == LINEAR:
        mixer = DeltaNet(b / "linear_attn", c.delta_shape(), c.taps("linear_conv_kernel_dim"), SILU)
    else:
        rope = c.rope(may_be_partial=True)  # On text, its three axes of position are one.
        mixer = Attention(b / "self_attn", c.heads, rope, bias=c.flag("attention_bias"), qk_norm=True, gated=True)
    return pre_norm(b, mixer, feed_forward(c, b / "mlp"))


def feed_forward(c: Config, b: Builder, *, renormalises: bool = True) -> Branch:
    c.refuse("hidden_act", unless=("silu", "swish"))
    return WithSharedExpert(c, b, renormalises) if c.count("num_experts") else Mlp(b, c.intermediate_size, SILU)


class WithSharedExpert(AddingBranch):
    def __init__(self, c: Config, b: Builder, renormalises: bool) -> None:
        self.shared = Mlp(b / "shared_expert", c.size("shared_expert_intermediate_size"), SILU)
        self.score = b.matrix({"shared_expert_gate": 1}, role="router")
        mixture = c.mixture("num_experts", "num_experts_per_tok", "moe_intermediate_size")
        self.experts = Experts(b, mixture, SILU, router="gate", renormalises=renormalises)

    def __call__(self, forward: Forward[Value], x: Value, norm: Norm | None, residual: Value | None = None) -> Value:
        shared = forward.ops.weigh(self.shared(forward, x, norm), forward.ops.linear(x, self.score, norm))
        return forward.ops.add(self.experts(forward, x, norm, residual), shared)
