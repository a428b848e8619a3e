"""A mixture of experts. Every rank routes alike, and has a share of each expert's inner units."""

from typing import NamedTuple

import torch

from sooner.backends.base import Gate, Norm, Routing, Value
from sooner.layers.builder import Builder
from sooner.layers.forward import Forward
from sooner.layers.residual import AddingBranch

MAX_EXPERTS, MAX_CHOSEN = 4096, 64
"""What the kernels take."""


class Mixture(NamedTuple):
    experts: int
    chosen: int
    units: int
    """Of each expert."""


class Experts(AddingBranch):
    def __init__(
        self,
        b: Builder,
        mixture: Mixture,
        gate: Gate,
        *,
        router: str,
        router_norm: Norm | None = None,
        renormalises: bool = True,
        scales: torch.Tensor | None = None,
        bias: bool = False,
        is_interleaved: bool = False,
    ) -> None:
        """The router reads the experts' own input, unless it has a norm of its own."""
        self.router = b.matrix({router: mixture.experts}, role="router", has_bias=bias)
        self.router_norm, self.routing = router_norm, Routing(mixture.chosen, renormalises, scales)
        b, inner = b / "experts", (mixture.units, b.shard.units(mixture.units))
        both = {
            "experts": mixture.experts,
            "chosen": mixture.chosen,
            "has_bias": bias,
            "is_interleaved": is_interleaved,
        }
        self.gate_up = b.matrix({"{}.gate_proj": inner, "{}.up_proj": inner}, fused="gate_up_proj", gate=gate, **both)
        self.down = b.matrix({"{}.down_proj": b.hidden_size}, inner, fused="down_proj", **both)

    def __call__(self, forward: Forward[Value], x: Value, norm: Norm | None, residual: Value | None = None) -> Value:
        scores, own = forward.ops.linear(x, self.router, self.router_norm or norm), forward.counted_once(residual)
        return forward.total(forward.ops.experts(x, norm, scores, self.routing, self.gate_up, self.down, own))
