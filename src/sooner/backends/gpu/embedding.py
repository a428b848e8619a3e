"""The lookup of a matrix's rows."""

import torch
import triton
import triton.language as tl

from sooner.backends.gpu.batch import HEADER, ROW_FIELDS, ROWS, TOKEN
from sooner.backends.gpu.launch import Launch
from sooner.backends.gpu.layouts import PANEL
from sooner.backends.gpu.packing import Packed
from sooner.backends.gpu.widening import weight_tile

_PANEL, _HEIGHT = tl.constexpr(PANEL), tl.constexpr(32)


def embed(table: torch.Tensor, rows: int, guesses: torch.Tensor, band: Packed, ids: range, out: torch.Tensor) -> Launch:
    """`ids` are all the matrix's tokens, counted from this band's first. The rows of other bands' are left alone."""
    sizes = (ids.start, len(ids), band.spec.outputs, band.spec.inputs, out.stride(0), band.weights.shape[3])
    grid = (triton.cdiv(rows, _HEIGHT.value), band.steps)
    return Launch(_embed, grid, table, guesses, band.weights, out, *sizes, *band.layout.constants)


@triton.jit(do_not_specialize=["first_id", "vocab_size", "outputs", "width"])
def _embed(
    table: tl.tensor,
    guesses: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    first_id: tl.tensor,
    vocab_size: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    step_size: tl.tensor,
    BITS: tl.constexpr,
    DEALT: tl.constexpr,
    KIND: tl.constexpr,
    LEVELS: tl.constexpr,
    PLANES: tl.constexpr,
) -> None:
    rows, step = tl.program_id(0) * _HEIGHT + tl.arange(0, _HEIGHT), tl.program_id(1)
    is_live = rows < tl.load(table + ROWS)
    tokens = tl.load(table + HEADER + rows * ROW_FIELDS + TOKEN, mask=is_live, other=0)
    guessed = tl.load(guesses + (-1 - tokens), mask=tokens < 0, other=0)
    columns = first_id + tl.minimum(tl.where(tokens < 0, guessed, tokens), vocab_size - 1)
    is_live &= (columns >= 0) & (columns < outputs)
    columns = tl.where(is_live, columns, 0)
    steps = weights + ((columns // _PANEL).to(tl.int64) * tl.num_programs(1) + step) * step_size
    tile = weight_tile(steps, columns % _PANEL, BITS, DEALT, KIND, LEVELS, PLANES)
    inputs = step * tile.shape[1] + tl.arange(0, tile.shape[1])[None, :]
    targets = out + rows.to(tl.int64)[:, None] * stride + inputs
    tl.store(targets, tile.to(tl.float32), mask=is_live[:, None] & (inputs < width))
