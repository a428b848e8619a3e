"""The one sum that all attention computes.

A row's keys are taken in tiles aligned to their places in its text, wherever they are stored, and the tiles in runs
that are folded from first to last. A tile or a run of which it sees nothing changes no bit. Scores are in base 2.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from sooner.backends.base import KvSpec
from sooner.backends.gpu import batch
from sooner.backends.gpu.chips import Chip
from sooner.backends.gpu.heads import head_tile
from sooner.backends.gpu.launch import IS_INTERPRETED, dot
from sooner.cache.pages import PAGE_TOKENS

SPLIT, _PAGE = tl.constexpr(batch.SPLIT), tl.constexpr(PAGE_TOKENS)
_NOTHING = tl.constexpr(-math.inf)
_TAIL = tl.constexpr(4)
"""A partial sum's weighted values are followed by its largest score and the sum of its weights, and kept aligned."""
_READ_TOGETHER = tl.constexpr(2 if IS_INTERPRETED else 8)
"""So many partial sums wait for the memory at once."""


class Tile(NamedTuple):
    queries: int
    """The (row, head) pairs that share one read of the keys and values."""
    keys: int
    size: int
    """Of a head, padded."""
    chunk: int
    """The dimensions that one product takes."""
    warps: int
    stages: int = 2

    @property
    def options(self) -> dict[str, int]:
        """Left to itself, the assembler may spill registers to make room for another program."""
        return dict(zip(("QUERIES", "KEYS", "D", "CHUNK", "num_warps", "num_stages"), self, strict=True), maxnreg=255)


def tile_for(spec: KvSpec, chip: Chip) -> Tile:
    """The largest that stays in the registers, and in 99 KB of shared memory."""
    size = head_tile(spec.head_dim)[1]
    if spec.dtype.itemsize == 4 and size > 16:  # Without tensor cores, a product holds both operands in registers.
        return Tile(32, 32, size, 32, 8, 1) if size <= 64 else Tile(16, 16, size, 16, 8, 1)
    if size <= 128:  # `mma.sync` takes its operands from registers too.
        return Tile(32 if chip.multiplies_by_warp else 64, 64, size, size, 4)
    return Tile(32, 64, size, size, 8) if size == 256 else Tile(16, 32, size, size, 8)


def partial_width(heads: int, head_dim: int) -> int:
    return heads * (head_tile(head_dim)[1] + int(_TAIL.value))


@triton.jit
def partial_at(
    partials: tl.tensor, room: tl.tensor, index: tl.tensor, head: tl.tensor, group: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    """They lie as (KV heads, `room`, `group`), so a tile's queries follow one another and need no addresses."""
    return partials + (((head // group).to(tl.int64) * room + index) * group + head % group) * (D + _TAIL)


@triton.jit
def slots_of(places: tl.tensor, mask: tl.tensor, in_order: tl.tensor, path: tl.tensor) -> tl.tensor:
    """Numbered within the text."""
    is_scattered = mask & (places >= in_order)
    return tl.where(is_scattered, tl.load(path + (places - in_order), mask=is_scattered, other=0), places)


@triton.jit
def stored_at(slots: tl.tensor, mask: tl.tensor, pages: tl.tensor) -> tl.tensor:
    """Numbered across pages."""
    return (tl.load(pages + slots // _PAGE, mask=mask, other=0) * _PAGE + slots % _PAGE).to(tl.int64)


@triton.jit
def first_chunk(queries: tl.tensor, head_dim: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    d = tl.arange(0, CHUNK)[None, :]
    return tl.load(queries[:, None] + d, mask=d < head_dim, other=0.0)


@triton.jit
def scores_of(
    held: tl.tensor, queries: tl.tensor, keys: tl.tensor, is_stored: tl.tensor, head_dim: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    """`queries` and `keys` point to heads, and the former's first chunk is `held`."""
    CHUNK: tl.constexpr = held.shape[1]
    d = tl.arange(0, CHUNK)[None, :]
    tile = tl.load(keys[:, None] + d, mask=is_stored[:, None] & (d < head_dim), other=0.0)
    scores = dot(held, tl.trans(tile), tl.zeros((queries.shape[0], keys.shape[0]), tl.float32))
    if D > CHUNK:
        for first in range(CHUNK, D, CHUNK):
            later = tl.load(keys[:, None] + first + d, mask=is_stored[:, None] & (first + d < head_dim), other=0.0)
            scores = dot(first_chunk(queries + first, head_dim - first, CHUNK), tl.trans(later), scores)
    return scores


@triton.jit
def sum_runs(
    queries: tl.tensor,
    lower: tl.tensor,
    upper: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    in_order: tl.tensor,
    path: tl.tensor,
    pages: tl.tensor,
    keys: tl.tensor,
    kv_heads: tl.tensor,
    head_dim: tl.tensor,
    partial: tl.tensor,
    count: tl.tensor,
    KEYS: tl.constexpr,
    D: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Of the places from `begin` up to `end`, each query sees those from `lower` to `upper`. `keys` is in slot 0.

    The sums of the first `count` queries are stored from `partial` on.
    """
    QUERIES: tl.constexpr = queries.shape[0]
    held, d = first_chunk(queries, head_dim, CHUNK), tl.arange(0, D)[None, :]
    all_top, all_total, all_sums = _no_keys(QUERIES, D)
    for run in range(begin // SPLIT * SPLIT, end, SPLIT):
        top, total = tl.full((QUERIES,), _NOTHING, tl.float32), tl.zeros((QUERIES,), tl.float32)
        sums = tl.zeros((QUERIES, D), tl.float32)
        for first in range(tl.maximum(run, begin // KEYS * KEYS), tl.minimum(run + SPLIT, end), KEYS):
            places = first + tl.arange(0, KEYS)
            is_stored = (places >= begin) & (places < end)
            slots = stored_at(slots_of(places, is_stored, in_order, path), is_stored, pages)
            heads = keys + slots * 2 * kv_heads * head_dim
            scores = scores_of(held, queries, heads, is_stored, head_dim, D)
            is_seen = (places[None, :] >= lower[:, None]) & (places[None, :] <= upper[:, None])
            scores = tl.where(is_seen, scores, _NOTHING)
            new_top = tl.maximum(top, tl.max(scores, 1))
            old, weights = _weight(top, new_top), _weight(scores, new_top[:, None])
            is_value = is_stored[:, None] & (d < head_dim)
            values = tl.load(heads[:, None] + kv_heads * head_dim + d, mask=is_value, other=0.0)
            top, total = new_top, total * old + tl.sum(weights, 1)
            sums = dot(weights.to(values.dtype), values, sums * old[:, None])
        all_top, all_total, all_sums = _fold((all_top, all_total, all_sums), (top[:, None], total[:, None], sums))
    query = tl.arange(0, QUERIES)[:, None]
    targets = partial + query * (D + _TAIL)
    tl.store(targets + d, all_sums, mask=query < count)
    tl.store(targets + D, all_top, mask=query < count)
    tl.store(targets + D + 1, all_total, mask=query < count)


@triton.jit
def finish(
    partial: tl.tensor,
    counts: tl.tensor,
    steps: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    head_dim: tl.tensor,
    D: tl.constexpr,
) -> None:
    """For each of some heads, folds `counts` partial sums that lie `steps` apart, and then its sink's score."""
    top, total, sums = _no_keys(counts.shape[0], D)
    d = tl.arange(0, D)[None, :]
    for first in range(0, tl.max(counts), _READ_TOGETHER):
        runs = ()
        for later in tl.static_range(_READ_TOGETHER):
            run = partial[:, None] + (first + later) * steps[:, None] * (D + _TAIL)
            runs += (_read(run, first + later < counts[:, None], D),)  # type: ignore[assignment]
        tl.debug_barrier()  # Or the assembler puts each load off until its value is needed.
        for later in tl.static_range(_READ_TOGETHER):
            top, total, sums = _fold((top, total, sums), runs[later])
    _, total, sums = _fold((top, total, sums), (sinks[:, None], 1.0, 0.0))
    tl.store(out[:, None] + d, (sums / total).to(out.dtype.element_ty), mask=(counts[:, None] > 0) & (d < head_dim))


@triton.jit
def _no_keys(QUERIES: tl.constexpr, D: tl.constexpr) -> tl.tensor:
    """The largest score, the sum of weights and the weighted values, before any key."""
    top, total = tl.full((QUERIES, 1), _NOTHING, tl.float32), tl.zeros((QUERIES, 1), tl.float32)
    return top, total, tl.zeros((QUERIES, D), tl.float32)


@triton.jit
def _read(partial: tl.tensor, mask: tl.tensor, D: tl.constexpr) -> tl.tensor:
    top, total = tl.load(partial + D, mask=mask, other=_NOTHING), tl.load(partial + D + 1, mask=mask, other=0.0)
    return top, total, tl.load(partial + tl.arange(0, D)[None, :], mask=mask, other=0.0)


@triton.jit
def _fold(earlier: tl.tensor, later: tl.tensor) -> tl.tensor:
    top, total, sums = earlier
    run_top, run_total, run_sums = later
    new_top = tl.maximum(top, run_top)
    old, new = _weight(top, new_top), _weight(run_top, new_top)
    return new_top, total * old + run_total * new, sums * old + run_sums * new


@triton.jit
def _weight(score: tl.tensor, top: tl.tensor) -> tl.tensor:
    return tl.exp2(score - tl.where(top == _NOTHING, 0.0, top))
