"""Kernels that take each row by itself: norms, sums, gates and copies. They compute in float32.

Their first three arguments are the batch's table, where in it the rows are counted, and the most that there may be.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sooner.backends.base import Gate, Norm
from sooner.backends.gpu import batch
from sooner.backends.gpu.gates import apply_gate, gate_arguments
from sooner.backends.gpu.launch import IS_INTERPRETED, Launch

# One program's tile. The interpreter takes as long for many short rows as for one.
_HEIGHT, _RUN = map(tl.constexpr, (32, 256) if IS_INTERPRETED else (1, 4096))
_WARPS = 8


class Placement(NamedTuple):
    """Each part of a row becomes `cap(norm(sum of its sources) * factor)`."""

    width: int
    """Of a part."""
    first_column: int = 0
    norm: Norm | None = None
    """With weights for all parts, on the device, in float32. Of a single source."""
    selects_outputs: bool = False
    first_source: int = 0
    sources: int = 1
    """They lie side by side."""
    parts: int = 1
    repeats: bool = False
    """Whether all parts have the same source."""
    factor: float = 1.0
    limit: float | None = None
    adds: bool = False


def place(table: torch.Tensor, count_at: int, rows: int, x: torch.Tensor, out: torch.Tensor, how: Placement) -> Launch:
    """Into columns of `out`, and into its type. Without a norm, `out` may be `x`."""
    weights, epsilon = how.norm or (None, 0.0)
    source = (x, x.stride(0), how.first_source, 0 if how.repeats else how.width, how.sources, int(how.selects_outputs))
    target = (out, out.stride(0), how.first_column, int(how.adds))
    formula = (weights, epsilon, float(how.factor), how.limit and float(how.limit))
    grid = (*_grid(rows, how.width), how.parts)
    return Launch(_place, grid, table, count_at, *source, *target, how.width, *formula, num_warps=_WARPS)


def gate_rows(
    table: torch.Tensor,
    count_at: int,
    rows: int,
    gates: torch.Tensor,
    partners: torch.Tensor,
    out: torch.Tensor,
    width: int,
    span: int,
    gate: Gate,
) -> Launch:
    """A gate serves `span` neighbouring partners. `out` may be either, if it is as wide."""
    tensors, sizes = (gates, partners, out), (gates.stride(0), out.stride(0), width, span)
    return Launch(_gate, _grid(rows, width), table, count_at, *tensors, *sizes, *gate_arguments(gate), num_warps=_WARPS)


def compare(
    table: torch.Tensor,
    count_at: int,
    rows: int,
    x: torch.Tensor,
    y: torch.Tensor,
    out: torch.Tensor,
    width: int,
    streams: int,
) -> Launch:
    """`width` is a stream's."""
    grid = (triton.cdiv(rows, _HEIGHT.value), streams)
    return Launch(_compare, grid, table, count_at, x, y, out, x.stride(0), out.stride(0), width, num_warps=_WARPS)


def convolve_blocks(
    table: torch.Tensor,
    count_at: int,
    rows: int,
    x: torch.Tensor,
    own: torch.Tensor,
    out: torch.Tensor,
    weights: torch.Tensor,
    groups: int,
    block_rows: int,
) -> Launch:
    """`own` has a weight for each tap and each of so many groups of channels."""
    taps, width = weights.shape
    sizes = (x.stride(0), own.stride(0), width, taps, groups, block_rows)
    return Launch(_convolve_blocks, _grid(rows, width), table, count_at, x, own, weights, out, *sizes, num_warps=_WARPS)


def rotate(
    table: torch.Tensor, rows: int, frequencies: torch.Tensor, scale: float, shift: int, out: torch.Tensor
) -> Launch:
    """`frequencies` has a row for short texts, and one for long ones."""
    half, grid = frequencies.shape[1], (triton.cdiv(rows, _HEIGHT.value),)
    sizes = (out.stride(0), half, triton.next_power_of_2(half))
    return Launch(_rotations, grid, table, frequencies, scale, shift, out, *sizes)


def _grid(rows: int, width: int) -> tuple[int, int]:
    return triton.cdiv(rows, _HEIGHT.value), triton.cdiv(width, _RUN.value)


@triton.jit
def _own_rows() -> tl.tensor:
    return (tl.program_id(0) * _HEIGHT + tl.arange(0, _HEIGHT)).to(tl.int64)[:, None]


@triton.jit
def _run_of(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["count_at", "selects", "adds"])
def _place(
    table: tl.tensor,
    count_at: tl.tensor,
    x: tl.tensor,
    in_stride: tl.tensor,
    first_source: tl.tensor,
    source_step: tl.tensor,
    sources: tl.tensor,
    selects: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    first_column: tl.tensor,
    adds: tl.tensor,
    width: tl.tensor,
    weights: tl.tensor,
    epsilon: tl.tensor,
    factor: tl.tensor,
    limit: tl.tensor,
) -> None:
    count = tl.load(table + count_at)
    if tl.program_id(0) * _HEIGHT < count:
        rows, part, offsets = _own_rows(), tl.program_id(2), tl.arange(0, _RUN)[None, :]
        columns, is_row, read = tl.program_id(1) * _RUN + offsets, rows < count, rows
        if selects != 0:
            read = tl.load(table + tl.load(table + batch.OUTPUTS_AT) + rows, mask=is_row, other=0).to(tl.int64)
        values, is_live = x + read * in_stride + (first_source + part * source_step), is_row & (columns < width)
        run = _run_of(values + columns, is_live)
        for source in range(1, sources):
            run += _run_of(values + source * width + columns, is_live)
        if weights is not None:
            own_weights, squares = _run_of(weights + part * width + columns, columns < width), run * run
            if width > _RUN:  # Each program of a row sums the whole of it, and in the same order.
                squares = tl.zeros((_HEIGHT, _RUN), tl.float32)
                for first in range(0, width, _RUN):
                    other = _run_of(values + first + offsets, is_row & (first + offsets < width))
                    squares += other * other
            run = run * tl.rsqrt(tl.sum(squares, 1) / width + epsilon)[:, None] * own_weights
        run *= factor
        if limit is not None:
            run = limit * (2.0 / (1.0 + tl.exp(-2.0 * run / limit)) - 1.0)
        targets = out + rows * out_stride + (first_column + part * width) + columns
        if adds != 0:
            run += _run_of(targets, is_live)
        tl.store(targets, run.to(out.dtype.element_ty), mask=is_live)


@triton.jit(do_not_specialize=["count_at"])
def _gate(
    table: tl.tensor,
    count_at: tl.tensor,
    gates: tl.tensor,
    partners: tl.tensor,
    out: tl.tensor,
    gate_stride: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    span: tl.tensor,
    kind: tl.tensor,
    sharpness: tl.tensor,
    limit: tl.tensor,
) -> None:
    count = tl.load(table + count_at)
    if tl.program_id(0) * _HEIGHT < count:
        rows, columns = _own_rows(), tl.program_id(1) * _RUN + tl.arange(0, _RUN)[None, :]
        places, is_live = rows * stride + columns, (rows < count) & (columns < width)
        run = _run_of(gates + rows * gate_stride + columns // span, is_live)
        tl.store(out + places, apply_gate(run, _run_of(partners + places, is_live), kind, sharpness, limit), is_live)


@triton.jit(do_not_specialize=["count_at"])
def _compare(
    table: tl.tensor,
    count_at: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
) -> None:
    count = tl.load(table + count_at)
    if tl.program_id(0) * _HEIGHT < count:
        rows, stream, products = _own_rows(), tl.program_id(1), tl.zeros((_HEIGHT, _RUN), tl.float32)
        for first in range(0, width, _RUN):
            columns = first + tl.arange(0, _RUN)[None, :]
            places, is_live = rows * stride + stream * width + columns, (rows < count) & (columns < width)
            products += _run_of(x + places, is_live) * _run_of(y + places, is_live)
        total = tl.sum(products, 1)[:, None]
        size = tl.sqrt(tl.maximum(tl.abs(total), 1e-6))
        signed = tl.where(total > 0, size, tl.where(total < 0, -size, total))  # 0 and NaN stay as they are.
        tl.store(out + rows * out_stride + stream, signed, mask=rows < count)


@triton.jit(do_not_specialize=["count_at", "taps", "groups", "block_rows"])
def _convolve_blocks(
    table: tl.tensor,
    count_at: tl.tensor,
    x: tl.tensor,
    own: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    own_stride: tl.tensor,
    width: tl.tensor,
    taps: tl.tensor,
    groups: tl.tensor,
    block_rows: tl.tensor,
) -> None:
    count = tl.load(table + count_at)
    if tl.program_id(0) * _HEIGHT < count:
        rows, columns = _own_rows(), tl.program_id(1) * _RUN + tl.arange(0, _RUN)[None, :]
        is_live, sums = (rows < count) & (columns < width), tl.zeros((_HEIGHT, _RUN), tl.float32)
        owns = own + rows * own_stride + columns // (width // groups)
        for tap in range(taps):
            reaches = is_live & (rows % block_rows >= tap)
            weight = _run_of(weights + tap * width + columns, columns < width) + _run_of(owns + tap * groups, reaches)
            sums += _run_of(x + (rows - tap) * stride + columns, reaches) * weight
        tl.store(out + rows * stride + columns, sums, mask=is_live)


@triton.jit(do_not_specialize=["shift", "half"])
def _rotations(
    table: tl.tensor,
    frequencies: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    half: tl.tensor,
    HALF: tl.constexpr,
) -> None:
    count = tl.load(table + batch.ROWS)
    if tl.program_id(0) * _HEIGHT < count:
        rows, pairs = _own_rows(), tl.arange(0, HALF)[None, :]
        fields, is_live = table + batch.HEADER + rows * batch.ROW_FIELDS, (rows < count) & (pairs < half)
        position = tl.load(fields + batch.POSITION, mask=rows < count, other=0) + shift
        is_long = tl.load(fields + batch.IS_LONG, mask=rows < count, other=0)
        angles = position.to(tl.float32) * _run_of(frequencies + is_long * half + pairs, is_live)
        tl.store(out + rows * stride + pairs, tl.cos(angles) * scale, mask=is_live)
        tl.store(out + rows * stride + half + pairs, tl.sin(angles) * scale, mask=is_live)
