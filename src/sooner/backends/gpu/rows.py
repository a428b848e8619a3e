"""Kernels that take one row at a time: RMSNorm and copies."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sooner.backends.base import Norm
from sooner.backends.gpu.batch import HEADER, OUTPUTS_AT, POSITION, ROW_FIELDS, ROWS
from sooner.backends.gpu.launch import Launch

_RUN = tl.constexpr(2048)


class Placement(NamedTuple):
    width: int
    first_column: int = 0
    norm: Norm | None = None
    """With its weights on the device, in float32."""
    selects_outputs: bool = False


def place(table: torch.Tensor, count_at: int, rows: int, x: torch.Tensor, out: torch.Tensor, how: Placement) -> Launch:
    """Copies rows into columns of `out`, and into its type."""
    weights, epsilon = how.norm or (None, 0.0)
    sizes = (how.width, x.stride(0), out.stride(0), how.first_column, int(how.selects_outputs))
    return Launch(_place, (rows,), table, count_at, x, out, weights, epsilon, *sizes, num_warps=8)


def rotate(table: torch.Tensor, rows: int, frequencies: torch.Tensor, scale: float, out: torch.Tensor) -> Launch:
    half = len(frequencies)
    return Launch(
        _rotations, (rows,), table, frequencies, scale, out, out.stride(0), half, triton.next_power_of_2(half)
    )


def copy_slots(source: torch.Tensor, target: torch.Tensor, slots: torch.Tensor, *, gathers: bool) -> Launch:
    """Between (layers, slots, width) tensors. One side is the cache, where `slots` lie; the other is dense."""
    sizes = (source.shape[1], target.shape[1], source.shape[2], int(gathers))
    return Launch(_copy_slots, (len(slots), len(source)), source, target, slots, *sizes)


@triton.jit(do_not_specialize=["count_at", "selects"])
def _place(
    table: tl.tensor,
    count_at: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    weights: tl.tensor,
    epsilon: tl.tensor,
    width: tl.tensor,
    in_stride: tl.tensor,
    out_stride: tl.tensor,
    first_column: tl.tensor,
    selects: tl.tensor,
) -> None:
    row = tl.program_id(0)
    if row < tl.load(table + count_at):
        source = row
        if selects != 0:
            source = tl.load(table + tl.load(table + OUTPUTS_AT) + row)
        values, targets = x + source.to(tl.int64) * in_stride, out + row.to(tl.int64) * out_stride + first_column
        if weights is not None:
            squares = tl.zeros((_RUN,), tl.float32)
            for first in range(0, width, _RUN):
                columns = first + tl.arange(0, _RUN)
                run = tl.load(values + columns, mask=columns < width, other=0.0).to(tl.float32)
                squares += run * run
            scale = tl.rsqrt(tl.sum(squares) / width + epsilon)
        for first in range(0, width, _RUN):
            columns = first + tl.arange(0, _RUN)
            run = tl.load(values + columns, mask=columns < width, other=0.0).to(tl.float32)
            if weights is not None:
                run = run * scale * tl.load(weights + columns, mask=columns < width, other=0.0)
            tl.store(targets + columns, run.to(out.dtype.element_ty), mask=columns < width)


@triton.jit
def _rotations(
    table: tl.tensor,
    frequencies: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    half: tl.tensor,
    HALF: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if row < tl.load(table + ROWS):
        pairs = tl.arange(0, HALF)
        position = tl.load(table + HEADER + row * ROW_FIELDS + POSITION).to(tl.float32)
        angles = position * tl.load(frequencies + pairs, mask=pairs < half, other=0.0)
        tl.store(out + row * stride + pairs, tl.cos(angles) * scale, mask=pairs < half)
        tl.store(out + row * stride + half + pairs, tl.sin(angles) * scale, mask=pairs < half)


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
