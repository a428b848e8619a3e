"""Copies between a cache's slots and a dense tensor."""

import torch
import triton
import triton.language as tl

from sooner.backends.gpu.launch import Launch

_RUN = tl.constexpr(2048)


def copy_slots(source: torch.Tensor, target: torch.Tensor, slots: torch.Tensor, *, gathers: bool) -> Launch:
    """Between (layers, slots, width) tensors. One side is the cache, where `slots` lie; the other is dense."""
    sizes = (source.shape[1], target.shape[1], source.shape[2], int(gathers))
    return Launch(_copy_slots, (len(slots), len(source)), source, target, slots, *sizes)


@triton.jit(do_not_specialize=["source_slots", "target_slots", "gathers"], do_not_specialize_on_alignment=["slots"])
def _copy_slots(
    source: tl.tensor,
    target: tl.tensor,
    slots: tl.tensor,
    source_slots: tl.tensor,
    target_slots: tl.tensor,
    width: tl.tensor,
    gathers: tl.tensor,
) -> None:
    index, layer = tl.program_id(0), tl.program_id(1).to(tl.int64)
    slot = tl.load(slots + index)
    values = source + (layer * source_slots + tl.where(gathers != 0, slot, index)) * width
    targets = target + (layer * target_slots + tl.where(gathers != 0, index, slot)) * width
    for first in range(0, width, _RUN):
        columns = first + tl.arange(0, _RUN)
        tl.store(targets + columns, tl.load(values + columns, mask=columns < width), mask=columns < width)
