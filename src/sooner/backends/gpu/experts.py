"""Chooses each row's experts, and adds up their results. product.py multiplies in between.

Choice number `row * chosen + rank` takes the next place in its expert's list. The order of a list is left to chance,
which is harmless, since a row's place in a tile changes none of its bits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sooner.backends.base import Routing
from sooner.backends.gpu.launch import IS_INTERPRETED, Launch
from sooner.backends.gpu.product import Counted

_HEIGHT, _RUN = tl.constexpr(4), tl.constexpr(256)
_TAKEN = tl.constexpr(-(2**63) + 1)


class Choices(NamedTuple):
    counts: torch.Tensor
    """The length of each expert's list. They are zero before `route`, and again after `combine`."""
    members: torch.Tensor
    """(places, experts)"""
    weights: torch.Tensor
    """(rows, chosen)"""


def route(rows: Counted, scores: torch.Tensor, routing: Routing, choices: Choices) -> Launch:
    """A warp chooses for a row, and need not wait for another. The interpreter pays by the program, and takes more."""
    experts, height = max(triton.next_power_of_2(len(choices.counts)), 32), 8 if IS_INTERPRETED else 1
    warps = triton.cdiv(experts, 1024)
    # A rank for every thread, so that none depends on a copy of an atomic's result.
    ranks = max(triton.next_power_of_2(routing.chosen), 32 * warps)
    return Launch(
        _route,
        (triton.cdiv(rows.most, height),),
        *(rows.table, rows.count_at, scores, scores.stride(0), len(choices.counts), routing.scales, *choices),
        *(routing.chosen, int(routing.renormalises), height, experts, ranks),
        num_warps=warps,
    )


def combine(
    rows: Counted, choices: Choices, results: torch.Tensor, out: torch.Tensor, width: int, adds: bool
) -> Launch:
    """`results` has a row for each choice."""
    return Launch(
        _combine,
        (triton.cdiv(rows.most, _HEIGHT.value), triton.cdiv(width, _RUN.value)),
        *(rows.table, rows.count_at, choices.counts, len(choices.counts), choices.weights),
        *(results, results.stride(0), out, out.stride(0), width, int(adds), choices.weights.shape[1]),
    )


@triton.jit(do_not_specialize=["count_at", "experts", "chosen", "renormalises"])
def _route(
    table: tl.tensor,
    count_at: tl.tensor,
    scores: tl.tensor,
    stride: tl.tensor,
    experts: tl.tensor,
    scales: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    weights: tl.tensor,
    chosen: tl.tensor,
    renormalises: tl.tensor,
    HEIGHT: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
) -> None:
    count = tl.load(table + count_at)
    if tl.program_id(0) * HEIGHT < count:
        rows = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
        numbers, ranks = tl.arange(0, EXPERTS)[None, :], tl.arange(0, CHOSEN)[None, :]
        own = scores + rows.to(tl.int64) * stride
        values = tl.load(own + numbers, mask=(rows < count) & (numbers < experts), other=-float("inf")).to(tl.float32)

        # Integers that sort as the scores do, with NaN highest, so that it reaches the logits. Ties go to the lowest.
        bits = values.to(tl.int32, bitcast=True)
        order = tl.where(values != values, 2**31 - 1, tl.where(bits < 0, -(bits & 2**31 - 1), bits))
        keys = order.to(tl.int64) << 32 | (EXPERTS - 1 - numbers)
        picks = tl.zeros((HEIGHT, CHOSEN), tl.int32)
        for rank in range(chosen):
            best = tl.max(keys, 1)[:, None]
            picks = tl.where(ranks == rank, EXPERTS - 1 - best.to(tl.int32), picks)
            keys = tl.where(keys == best, _TAKEN, keys)

        is_live = (rows < count) & (ranks < chosen)
        picked = tl.load(own + picks, mask=is_live, other=-float("inf")).to(tl.float32)
        top = tl.sum(tl.where(ranks == 0, picked, 0.0), 1)[:, None]
        terms = tl.exp(picked - top)
        shares = terms / (tl.sum(terms, 1) if renormalises != 0 else tl.sum(tl.exp(values - top), 1))[:, None]
        if scales is not None:
            shares *= tl.load(scales + picks)
        tl.store(weights + rows * chosen + ranks, shares, mask=is_live)
        places = tl.atomic_add(counts + picks, 1, mask=is_live, sem="relaxed")
        tl.store(members + places.to(tl.int64) * experts + picks, rows * chosen + ranks, mask=is_live)


@triton.jit(do_not_specialize=["count_at", "experts", "adds"])
def _combine(
    table: tl.tensor,
    count_at: tl.tensor,
    counts: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    results: tl.tensor,
    result_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    adds: tl.tensor,
    CHOSEN: tl.constexpr,
) -> None:
    if tl.program_id(0) + tl.program_id(1) == 0:
        for first in range(0, experts, _RUN):
            tl.store(counts + first + tl.arange(0, _RUN), 0, mask=first + tl.arange(0, _RUN) < experts)
    count = tl.load(table + count_at)
    if tl.program_id(0) * _HEIGHT < count:
        rows = (tl.program_id(0) * _HEIGHT + tl.arange(0, _HEIGHT)).to(tl.int64)[:, None]
        columns = tl.program_id(1) * _RUN + tl.arange(0, _RUN)[None, :]
        is_live, targets = (rows < count) & (columns < width), out + rows * out_stride + columns
        residual = tl.load(targets, mask=is_live & (adds != 0), other=0.0)
        sums = tl.zeros((_HEIGHT, _RUN), tl.float32)
        for rank in tl.static_range(CHOSEN):
            result = tl.load(results + (rows * CHOSEN + rank) * result_stride + columns, mask=is_live, other=0.0)
            sums += tl.load(weights + rows * CHOSEN + rank, mask=rows < count, other=0.0) * result
        tl.store(targets, (residual + sums).to(out.dtype.element_ty), mask=is_live)
