"""Chooses the tokens of sparse attention: pools each finished group's key, scores the groups, and keeps the best."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sooner.backends.base import KvSpec, Norm
from sooner.backends.gpu import batch
from sooner.backends.gpu.heads import head_tile, inverse_rms, partners_of, turn
from sooner.backends.gpu.launch import IS_INTERPRETED, Launch
from sooner.backends.gpu.softmax import Tile, first_chunk, scores_of, slots_of, stored_at

_RUN = tl.constexpr(32 if IS_INTERPRETED else 1024)
"""Of the scores that a row looks through at once."""
_DIGIT_BITS, _DIGITS = tl.constexpr(4), tl.constexpr(16)


class Groups(NamedTuple):
    first_position: int
    tokens: int
    chosen: int

    @property
    def most_tokens(self) -> int:
        """That a row attends to."""
        return (self.chosen + 1) * self.tokens - 1


def rows_per_block(heads: int, tile: Tile) -> int:
    return max(tile.queries // int(triton.next_power_of_2(heads)), 1)


def pool(
    table: torch.Tensor,
    rows: int,
    cache: torch.Tensor,
    rotations: torch.Tensor,
    pairs: int,
    norm: Norm,
    groups: Groups,
) -> Launch:
    """A group's key becomes the value of its last slot."""
    tile = head_tile(head_dim := len(norm.weight))
    turns = (rotations, rotations.stride(0), pairs)
    return Launch(_pool, (triton.cdiv(rows, tile[0]),), table, cache, head_dim, *norm, *turns, *groups[:2], *tile)


def score(
    table: torch.Tensor,
    programs: int,
    queries: torch.Tensor,
    cache: torch.Tensor,
    scores: torch.Tensor,
    spec: KvSpec,
    groups: Groups,
    tile: Tile,
) -> Launch:
    """`scores` has a row for each run of each row, and a row's groups follow one another from its first."""
    heads = int(triton.next_power_of_2(spec.heads))
    options = tile._replace(queries=heads * rows_per_block(heads, tile)).options
    sizes = (queries.stride(0), scores.stride(0), spec.heads, spec.head_dim, *groups, heads)
    return Launch(_score, (programs | 1,), table, queries, cache, scores, *sizes, **options)


def choose(table: torch.Tensor, rows: int, scores: torch.Tensor, chosen: torch.Tensor, groups: Groups) -> Launch:
    """Lists, for each row, the slots that it attends to, in the order of the text."""
    return Launch(_choose, (rows,), table, scores, chosen, scores.stride(0), chosen.stride(0), *groups, num_warps=8)


@triton.jit
def count_chosen(position: tl.tensor, lowest: tl.tensor, size: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Of tokens."""
    tokens = tl.maximum(position + 1 - lowest, 1)
    return tl.minimum(tokens // size, wanted) * size + tokens % size


@triton.jit
def _whole_groups(end: tl.tensor, lowest: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.maximum(end - lowest, 0) // size


@triton.jit(do_not_specialize=["pairs", "lowest", "size"])
def _pool(
    table: tl.tensor,
    cache: tl.tensor,
    head_dim: tl.tensor,
    weights: tl.tensor,
    epsilon: tl.tensor,
    rotations: tl.tensor,
    rotation_stride: tl.tensor,
    pairs: tl.tensor,
    lowest: tl.tensor,
    size: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
) -> None:
    count = tl.load(table + batch.ROWS)
    if tl.program_id(0) * HEADS < count:
        row, d = (tl.program_id(0) * HEADS + tl.arange(0, HEADS))[:, None], tl.arange(0, D)[None, :]
        fields = table + batch.HEADER + tl.minimum(row, count - 1) * batch.ROW_FIELDS
        position, in_order = tl.load(fields + batch.POSITION), tl.load(fields + batch.IN_ORDER)
        path, pages = table + tl.load(fields + batch.PATH_AT), table + tl.load(fields + batch.PAGES_AT)
        finishes = (row < count) & (position >= lowest) & ((position + 1 - lowest) % size == 0)
        is_live, turns, partner = finishes & (d < head_dim), finishes & (d < 2 * pairs), partners_of(d, pairs)
        x, partners = tl.zeros((HEADS, D), tl.float32), tl.zeros((HEADS, D), tl.float32)
        for token in range(size):
            slots = slots_of(position + 1 - size + token, finishes, in_order, path)
            keys = cache + stored_at(slots, finishes, pages) * 2 * head_dim
            x += tl.load(keys + d, mask=is_live, other=0.0).to(tl.float32)
            partners += tl.load(keys + partner, mask=turns, other=0.0).to(tl.float32)
        factor = inverse_rms(x / size, head_dim, epsilon) / size
        x = x * factor * tl.load(weights + d, mask=d < head_dim, other=0.0)
        partners = partners * factor * tl.load(weights + partner, mask=d < 2 * pairs, other=0.0)
        x = turn(x, partners, rotations + row * rotation_stride, d, pairs, turns)
        values = cache + (tl.load(fields + batch.SLOT).to(tl.int64) * 2 + 1) * head_dim + d
        tl.store(values, x.to(cache.dtype.element_ty), mask=is_live)


@triton.jit(do_not_specialize=["score_stride", "heads", "lowest", "size", "wanted"])
def _score(
    table: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    scores: tl.tensor,
    stride: tl.tensor,
    score_stride: tl.tensor,
    heads: tl.tensor,
    head_dim: tl.tensor,
    lowest: tl.tensor,
    size: tl.tensor,
    wanted: tl.tensor,
    HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    D: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A job takes the groups that end within its positions."""
    HEIGHT: tl.constexpr = QUERIES // HEADS
    blocks, query = tl.cdiv(tl.load(table + batch.TALLEST), HEIGHT), tl.arange(0, QUERIES)
    for number in range(tl.program_id(0), tl.load(table + batch.JOBS) * blocks, tl.num_programs(0)):
        job = table + tl.load(table + batch.JOBS_AT) + number // blocks * batch.JOB_FIELDS
        first_row = tl.load(job + batch.FIRST_ROW) + number % blocks * HEIGHT
        last_row = tl.load(job + batch.FIRST_ROW) + tl.load(job + batch.HEIGHT) - 1
        row = first_row + tl.arange(0, HEIGHT)
        fields = table + batch.HEADER + tl.minimum(row, last_row) * batch.ROW_FIELDS
        groups = _whole_groups(tl.load(fields + batch.POSITION) + 1, lowest, size)
        groups = tl.where((row <= last_row) & (groups > wanted), groups, 0)
        begin = _whole_groups(tl.load(job + batch.BEGIN), lowest, size)
        end = tl.minimum(_whole_groups(tl.load(job + batch.END), lowest, size), tl.max(groups))
        if begin < end:
            leader = table + batch.HEADER + first_row * batch.ROW_FIELDS
            in_order = tl.load(leader + batch.IN_ORDER)
            path, pages = table + tl.load(leader + batch.PATH_AT), table + tl.load(leader + batch.PAGES_AT)
            own = queries + tl.minimum(first_row + query // HEADS, last_row).to(tl.int64) * stride
            own += tl.minimum(query % HEADS, heads - 1) * head_dim
            held = first_chunk(own, head_dim, CHUNK)
            targets = scores + tl.load(fields + batch.FIRST_RUN).to(tl.int64) * score_stride
            for first in range(begin, end, KEYS):
                group = first + tl.arange(0, KEYS)
                slots = slots_of(lowest + (group + 1) * size - 1, group < end, in_order, path)
                keys = cache + (stored_at(slots, group < end, pages) * 2 + 1) * head_dim
                products = scores_of(held, own, keys, group < end, head_dim, D)
                products = tl.where((query % HEADS < heads)[:, None] & (products > 0), products, 0.0)
                sums = tl.sum(tl.reshape(products, (HEIGHT, HEADS, KEYS)), 1)
                is_wanted = group[None, :] < tl.minimum(groups, end)[:, None]
                tl.store(targets[:, None] + group[None, :], sums, mask=is_wanted)


@triton.jit
def _bits(scores: tl.tensor, group: tl.tensor, groups: tl.tensor) -> tl.tensor:
    """No score is negative or NaN, so their bits are in their order."""
    return tl.load(scores + group, mask=group < groups, other=-1.0).to(tl.int32, bitcast=True)


@triton.jit
def _cut(scores: tl.tensor, groups: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """The bits of the lowest score that is kept, found digit by digit, and how many scores are higher."""
    digits, cut, higher = tl.arange(0, _DIGITS), tl.zeros_like(groups), tl.zeros_like(groups)
    for done in range(_DIGIT_BITS, 33, _DIGIT_BITS):
        floors, reaching = cut * _DIGITS + digits, tl.zeros((_DIGITS, _RUN), tl.int32)
        for first in range(0, groups, _RUN):
            leading = _bits(scores, first + tl.arange(0, _RUN), groups) >> (32 - done)
            reaching += (leading[None, :] >= floors[:, None]).to(tl.int32)
        counts = tl.sum(reaching, 1)
        cut = tl.max(tl.where(counts >= wanted, floors, 0))
        higher = tl.maximum(higher, tl.max(tl.where(counts >= wanted, 0, counts)))
    return cut, higher


@triton.jit(do_not_specialize=["score_stride", "lowest", "size", "wanted"])
def _choose(
    table: tl.tensor,
    scores: tl.tensor,
    chosen: tl.tensor,
    score_stride: tl.tensor,
    stride: tl.tensor,
    lowest: tl.tensor,
    size: tl.tensor,
    wanted: tl.tensor,
) -> None:
    row = tl.program_id(0)
    if row < tl.load(table + batch.ROWS):
        fields, listed = table + batch.HEADER + row * batch.ROW_FIELDS, chosen + row.to(tl.int64) * stride
        position, in_order = tl.load(fields + batch.POSITION), tl.load(fields + batch.IN_ORDER)
        path, offsets = table + tl.load(fields + batch.PATH_AT), tl.arange(0, _RUN)
        groups, count = _whole_groups(position + 1, lowest, size), count_chosen(position, lowest, size, wanted)
        kept = tl.zeros_like(groups)
        if groups > wanted:
            own = scores + tl.load(fields + batch.FIRST_RUN).to(tl.int64) * score_stride
            cut, higher = _cut(own, groups, wanted)
            ties = wanted - higher
            for first in range(0, groups, _RUN):
                bits = _bits(own, first + offsets, groups)
                is_tied = (bits == cut).to(tl.int32)
                is_kept = (bits > cut) | ((bits == cut) & (tl.cumsum(is_tied, 0) <= ties))
                ranks = kept + tl.cumsum(is_kept.to(tl.int32), 0) - 1
                for token in range(size):
                    slots = slots_of(lowest + (first + offsets) * size + token, is_kept, in_order, path)
                    tl.store(listed + ranks * size + token, slots, mask=is_kept)
                kept, ties = kept + tl.sum(is_kept.to(tl.int32)), ties - tl.sum(is_tied)
        for rest in range(kept * size, count, _RUN):  # The text's last tokens: an unfinished group, or all of them.
            places = rest + offsets
            last_slots = slots_of(position + 1 - count + places, places < count, in_order, path)
            tl.store(listed + places, last_slots, mask=places < count)
