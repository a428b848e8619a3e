"""Functions that give the same bits on every machine, which the platform's maths library and PyTorch do not.

They use only what IEEE 754 defines to the last bit: sums, products, quotients and `math.sqrt`.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
"""The first is short enough for exact products."""
_MOST_EXPONENT = 709


def log(x: float) -> float:
    if not 0 < x < math.inf:
        return -math.inf if x == 0 else x if x > 0 else math.nan
    mantissa, exponent = math.frexp(x)
    if mantissa * mantissa < 0.5:
        mantissa, exponent = 2 * mantissa, exponent - 1
    ratio, series = (mantissa - 1) / (mantissa + 1), 0.0
    for order in range(23, 0, -2):
        series = series * ratio * ratio + 2 / order
    return exponent * _LN2_HIGH + (series * ratio + exponent * _LN2_LOW)


def exp(x: float) -> float:
    if not abs(x) < _MOST_EXPONENT:
        return 0.0 if x < 0 else x * math.inf
    exponent, series = round(x / _LN2_HIGH), 1.0
    rest = x - exponent * _LN2_HIGH - exponent * _LN2_LOW
    for order in range(14, 0, -1):
        series = 1 + series * rest / order
    return math.ldexp(series, exponent)


def each(function: Callable[[float], float], small: "torch.Tensor") -> "torch.Tensor":
    """Of each element, in float32."""
    return small.float().new_tensor([function(x) for x in small.flatten().tolist()]).view(small.shape)


def product(left: "torch.Tensor", right: "torch.Tensor") -> "torch.Tensor":
    """`left @ right.T`, about as accurate as in float32."""
    return (_on_grid(left) @ _on_grid(right).T).float()


def lengths(rows: "torch.Tensor") -> "torch.Tensor":
    grid = _on_grid(rows)
    return each(math.sqrt, (grid * grid).sum(dim=1))


def _on_grid(rows: "torch.Tensor") -> "torch.Tensor":
    """In float64, and rounded so that any sum of two rows' products is exact, whatever its order."""
    bits = (53 - rows.shape[1].bit_length()) // 2
    largest = rows.abs().amax(dim=1, keepdim=True).double().clamp(min=2.0**-200)
    step = largest / largest.frexp().mantissa / 2**bits
    return rows.div(step).round().mul(step)
