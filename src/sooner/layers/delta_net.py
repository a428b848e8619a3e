"""Gated DeltaNet: linear attention, whose heads the ranks share. It remembers a text in a state of fixed size."""

import torch

from sooner.arithmetic import each, exp
from sooner.backends.base import Convolution, ConvolutionShape, DeltaRule, DeltaShape, Gate, Norm, Value
from sooner.layers.builder import Builder, head_rows, shifted
from sooner.layers.forward import Forward
from sooner.layers.residual import AddingBranch


class DeltaNet(AddingBranch):
    writes_cache = True

    def __init__(self, b: Builder, shape: DeltaShape, taps: int, gate: Gate) -> None:
        key_heads, value_heads = b.shard.heads(shape.key_heads), b.shard.heads(shape.value_heads)
        keys, values = head_rows(key_heads, shape.key_dim), head_rows(value_heads, shape.value_dim)
        all_keys, all_values = shape.key_heads * shape.key_dim, shape.value_heads * shape.value_dim
        channels, own = 2 * all_keys + all_values, (keys, shifted(keys, all_keys), shifted(values, 2 * all_keys))
        self.inputs = b.matrix({"in_proj_qkv": (channels, *own), "in_proj_z": (all_values, values)})
        # An error in a decay grows with every token, so these few weights are rounded as little as a router's.
        self.rates = b.matrix(
            dict.fromkeys(("in_proj_b", "in_proj_a"), (shape.value_heads, value_heads)), role="router"
        )
        self.output = b.matrix({"out_proj": b.hidden_size}, (all_values, values))

        def per_head(name: str) -> torch.Tensor:
            return b.tensor(name, shape.value_heads)[value_heads.start : value_heads.stop]

        stored = b.tensor("conv1d.weight", channels, 1, taps)
        weights = torch.cat([stored[rows.start : rows.stop, 0] for rows in own])
        self.convolution = Convolution(b.state(ConvolutionShape(len(weights), taps)), weights, activates=True)
        state = b.state(shape._replace(key_heads=len(key_heads), value_heads=len(value_heads)))
        norm = Norm(b.tensor("norm.weight", shape.value_dim), b.norm_epsilon)  # Its weights have no offset.
        self.rule = DeltaRule(state, each(exp, per_head("A_log")), per_head("dt_bias"), norm, gate)

    def __call__(self, forward: Forward[Value], x: Value, norm: Norm | None, residual: Value | None = None) -> Value:
        ops = forward.ops
        mixed = ops.convolve(ops.linear(x, self.inputs, norm), self.convolution)
        return forward.project(ops.delta_rule(mixed, ops.linear(x, self.rates, norm), self.rule), self.output, residual)
