"""How kernels find a layer's state and trail."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl


class StatePlace(NamedTuple):
    """The kernels' arguments for one layer. Each number counts floats, and is a multiple of 16."""

    addresses: torch.Tensor
    """Of the slots and of the trail. Since kernels read them here, a captured pass outlives either's growth."""
    state_at: int
    trail_at: int
    slot_floats: int
    trail_floats: int


@triton.jit
def locate(addresses: tl.tensor, state_at: tl.tensor, trail_at: tl.tensor) -> tl.tensor:
    """The layer's part of the first slot, and of the trail's first row."""
    states = tl.multiple_of(tl.load(addresses).to(tl.pointer_type(tl.float32)), 16)
    trail = tl.multiple_of(tl.load(addresses + 1).to(tl.pointer_type(tl.float32)), 16)
    return states + state_at, trail + trail_at
