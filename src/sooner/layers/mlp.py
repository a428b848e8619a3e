"""The gated feed-forward layer, whose inner units the ranks share."""

from sooner.backends.base import Gate, Norm, Value
from sooner.layers.builder import Builder
from sooner.layers.forward import Forward
from sooner.layers.residual import AddingBranch


class Mlp(AddingBranch):
    def __init__(self, b: Builder, units: int, gate: Gate, *, bias: bool = False) -> None:
        inner = (units, b.shard.units(units))
        self.gate_up = b.matrix({"gate_proj": inner, "up_proj": inner}, fused="gate_up_proj", gate=gate, has_bias=bias)
        self.down = b.matrix({"down_proj": b.hidden_size}, inner, has_bias=bias)

    def __call__(self, forward: Forward[Value], x: Value, norm: Norm | None, residual: Value | None = None) -> Value:
        return forward.project(forward.ops.linear(x, self.gate_up, norm), self.down, residual)
