"""Gemma 4. Full layers have wider heads than those with a window.

The small models share the keys and values of their last layers, and give each layer an embedding of its own. The 26B
runs experts beside each MLP.
"""

import math
from dataclasses import replace

from sooner.backends.base import Norm, Value
from sooner.errors import OptionError
from sooner.layers.attention import Attention
from sooner.layers.builder import Builder
from sooner.layers.embedding import Embedding
from sooner.layers.experts import Experts
from sooner.layers.forward import Forward
from sooner.layers.mlp import Mlp
from sooner.layers.residual import Residual, Scale, Step, sandwich_norm
from sooner.models.config import FULL, SLIDING, Config
from sooner.models.registry import Family
from sooner.models.transformer import Transformer

DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "global_head_dim": 512,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
UNIFIED = DEFAULTS | {"max_position_embeddings": 262144, "sliding_window": 1024, "hidden_size_per_layer_input": 0}
_TINY = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 19, "layer_types": [SLIDING, FULL] * 2}
_TINY |= {"num_hidden_layers": 4, "final_logit_softcapping": 2.0}
_KEYS_AS_VALUES = _TINY | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 40}
SAMPLES = {
    "shared": _TINY | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 24},
    "experts": _KEYS_AS_VALUES | _EXPERTS | {"hidden_size_per_layer_input": 0},
}


@Family("Gemma 4", "gemma4_text", DEFAULTS, wrappers=("gemma4",), samples=SAMPLES)
@Family("Gemma 4", "gemma4_unified_text", UNIFIED, wrappers=("gemma4_unified",), samples={"dense": _KEYS_AS_VALUES})
def build(c: Config, b: Builder) -> Transformer:
    c.refuse("use_bidirectional_attention", unless=(None, "vision"))
    inputs = LayerInputs(c, b / "model") if c.count("hidden_size_per_layer_input") else None
    first_shared, writers = c.num_layers - c.count("num_kv_shared_layers"), shared_caches(c)

    def layer(c: Config, b: Builder, index: int) -> list[Step]:
        kind, is_shared = layer_kind(c, index), index >= first_shared
        if is_shared and kind not in writers:
            raise OptionError(f"num_kv_shared_layers leaves no {kind} layer to share")
        attention = attention_of(c, b, kind, c.window(kind), writers[kind] if is_shared else None)
        units = c.intermediate_size * (2 if is_shared and c.flag("use_double_wide_mlp") else 1)
        mlp = Mlp(b / "mlp", units, c.gate("hidden_activation"))
        steps = sandwich_norm(b, attention, ExpertsBeside(c, b, mlp) if c.flag("enable_moe_block") else mlp)
        if inputs:
            steps.append(Residual(None, LayerInput(c, b, inputs, index), b.norm("post_per_layer_input_norm")))
        return [*steps, Scale(float(b.tensor("layer_scalar", 1)))]

    cap = c.get("final_logit_softcapping") and c.number("final_logit_softcapping")
    return Transformer(c, b, layer, embedding_factor=math.sqrt(c.hidden_size), after_embedding=inputs, logit_cap=cap)


def layer_kind(c: Config, index: int) -> str:
    return FULL if index == c.num_layers - 1 else c.layer_type(index, is_other=(index + 1) % 6 > 0)


def shared_caches(c: Config) -> dict[str, int]:
    """The last cache of each kind, which later layers and an assistant read."""
    return {layer_kind(c, index): index for index in range(c.num_layers - c.count("num_kv_shared_layers"))}


def of_kind(c: Config, kind: str) -> Config:
    """With the heads that such a layer has."""
    if kind != FULL or "per_layer_config" in c.settings:
        return c
    keys = (c.flag("attention_k_eq_v") and c.get("num_global_key_value_heads")) or c.heads.keys
    return c.replace(head_dim=c.get("global_head_dim"), num_key_value_heads=keys)


def attention_of(c: Config, b: Builder, kind: str, window: int, reads: int | None, shift: int = 0) -> Attention:
    c = of_kind(c, kind)
    return Attention(
        b / "self_attn",
        c.heads,
        replace(c.rope(kind), shift=shift),
        window,
        bias=c.flag("attention_bias"),
        qk_norm=True,
        value_norm=True,
        scale=1.0,
        keys_as_values=kind == FULL and c.flag("attention_k_eq_v"),
        reads=reads,
    )


class ExpertsBeside:
    """The MLP and the experts read the same stream through norms of their own, and their normed results are added."""

    writes_cache = False

    def __init__(self, c: Config, b: Builder, mlp: Mlp) -> None:
        mixture = c.mixture("num_experts", "top_k_experts", "moe_intermediate_size")
        norm = Norm(b.tensor("router.scale", c.hidden_size) / math.sqrt(c.hidden_size), c.norm_eps)
        scales = b.tensor("router.per_expert_scale", mixture.experts)
        gate = c.gate("hidden_activation")
        self.mlp, self.experts = mlp, Experts(b, mixture, gate, router="router.proj", router_norm=norm, scales=scales)
        self.after_mlp, self.after_experts = (b.norm(f"post_feedforward_layernorm_{number}") for number in (1, 2))
        self.before_experts = b.norm("pre_feedforward_layernorm_2")

    def __call__(self, forward: Forward[Value], x: Value, norm: Norm | None) -> Value:
        dense = forward.ops.join([(self.mlp(forward, x, norm), self.after_mlp)])
        return forward.ops.add(dense, self.experts(forward, x, self.before_experts), self.after_experts)


class LayerInputs:
    """Each layer's own input is (its row of a second table + a normed projection of the embedding) / sqrt(2)."""

    def __init__(self, c: Config, b: Builder) -> None:
        c.refuse("vocab_size_per_layer_input", unless=(c.vocab_size,))
        self.width, self.factor = c.size("hidden_size_per_layer_input"), 1 / math.sqrt(c.hidden_size)
        total = c.num_layers * self.width
        self.table = Embedding(b, "embed_tokens_per_layer", c.vocab_size, width=total, factor=math.sqrt(self.width))
        self.projection = b.matrix({"per_layer_model_projection": total})
        self.norm = b.norm("per_layer_projection_norm", self.width)

    def __call__(self, forward: Forward[Value], embedded: Value) -> None:
        forward.share("looked up", self.table(forward))
        forward.share("projected", forward.ops.scale(forward.ops.linear(embedded, self.projection), self.factor))

    def of_layer(self, forward: Forward[Value], index: int) -> Value:
        ops, first = forward.ops, index * self.width
        row, projected = (ops.columns(forward.shared(key), first, self.width) for key in ("looked up", "projected"))
        return ops.scale(ops.add(row, projected, self.norm), 1 / math.sqrt(2))


class LayerInput:
    """The stream gates the layer's own input."""

    writes_cache = False

    def __init__(self, c: Config, b: Builder, inputs: LayerInputs, index: int) -> None:
        self.inputs, self.index, self.activation = inputs, index, c.gate("hidden_activation")
        self.gate = b.matrix({"per_layer_input_gate": inputs.width})
        self.projection = b.matrix({"per_layer_projection": c.hidden_size}, inputs.width)

    def __call__(self, forward: Forward[Value], x: Value, norm: Norm | None) -> Value:
        ops, own = forward.ops, self.inputs.of_layer(forward, self.index)
        return ops.linear(ops.multiply(ops.linear(x, self.gate, norm), own, self.activation), self.projection)
