"""Every `Gate`, as one function for the kernels. Which one is an ordinary argument, so that they share a binary."""

import triton
import triton.language as tl

from sooner.backends.base import Gate

# Triton would compile anew for an argument of 0 or 1.
_KINDS = {"silu": 2, "gelu": 3, "clamped_silu": 4, "sigmoid": 5, "identity": 6}
_GELU, _CLAMPED, _SIGMOID, _IDENTITY = map(tl.constexpr, range(3, 7))


def gate_arguments(gate: Gate) -> tuple[int, float, float]:
    """The last three of `apply_gate`."""
    return _KINDS[gate.activation], float(gate.sharpness), float(gate.limit)


@triton.jit
def apply_gate(x: tl.tensor, partner: tl.tensor, kind: tl.tensor, sharpness: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Of two float32 tensors of one shape. A NaN stays one."""
    if kind != _IDENTITY:
        steepened = x
        if kind == _GELU:  # (1 + tanh t) / 2 is the sigmoid of 2t.
            steepened = x * (x * x * 0.0713548163 + 1.59576912)
        elif kind == _CLAMPED:
            x = tl.where(x > limit, limit, x)
            partner = tl.where(partner > limit, limit, tl.where(partner < -limit, -limit, partner)) + 1.0
            steepened = x * sharpness
        x = tl.where(kind == _SIGMOID, 1.0, x) / (1.0 + tl.exp(-steepened))
    return x * partner
