"""Makes heads ready for attention: norms and rotations, then queries into a buffer and the rest into the cache."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sooner.backends.base import KvSpec
from sooner.backends.gpu import batch
from sooner.backends.gpu.launch import Launch

_PROGRAM_VALUES = 512


class Preparation(NamedTuple):
    """Of a row that holds queries, then keys, then perhaps values."""

    heads: int
    kv_heads: int
    """0 if it has no keys."""
    keys_as_values: bool
    weights: torch.Tensor
    """Of the queries', the keys' and the values' norms, with ones where there is none."""
    are_normed: tuple[bool, ...]
    epsilon: float
    scales: torch.Tensor
    """Of the queries, one for each `scale_period` positions."""
    scale_period: int
    turned_pairs: int
    turns_keys: bool


def head_tile(head_dim: int) -> tuple[int, int]:
    """How many heads a program takes, of any rows, and their padded size."""
    size = max(16, int(triton.next_power_of_2(head_dim)))
    return max(_PROGRAM_VALUES // size, 1), size


def prepare(
    table: torch.Tensor,
    count_at: int,
    rows: int,
    qkv: torch.Tensor,
    rotations: torch.Tensor,
    queries: torch.Tensor,
    cache: torch.Tensor,
    spec: KvSpec,
    how: Preparation,
) -> Launch:
    """`queries` has a row for each token, even if `qkv` has the outputs' alone."""
    tile, all_heads = head_tile(spec.head_dim), how.heads + how.kv_heads
    source = (qkv, qkv.stride(0), how.heads, how.kv_heads, spec.head_dim, int(how.keys_as_values))
    norms = (how.weights, sum(is_normed << kind for kind, is_normed in enumerate(how.are_normed)), how.epsilon)
    turns = (rotations, rotations.stride(0), how.turned_pairs, all_heads if how.turns_keys else how.heads)
    targets = (how.scales, len(how.scales), how.scale_period, queries, queries.stride(0), cache, int(spec.window > 0))
    grid = (triton.cdiv(rows * all_heads, tile[0]),)
    return Launch(_prepare, grid, table, count_at, *source, *norms, *turns, *targets, *tile)


@triton.jit
def partners_of(d: tl.tensor, pairs: tl.tensor) -> tl.tensor:
    """The dimension with which each turns, if it does."""
    return tl.where(d < pairs, d + pairs, d - pairs)


@triton.jit
def inverse_rms(x: tl.tensor, head_dim: tl.tensor, epsilon: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1) / head_dim + epsilon)[:, None]


@triton.jit
def turn(
    x: tl.tensor, partners: tl.tensor, rotations: tl.tensor, d: tl.tensor, pairs: tl.tensor, turns: tl.tensor
) -> tl.tensor:
    angles = rotations + tl.where(d < pairs, d, d - pairs)
    cosines, sines = tl.load(angles, mask=turns, other=1.0), tl.load(angles + pairs, mask=turns, other=0.0)
    return x * cosines + tl.where(d < pairs, -partners, partners) * sines


_COUNTS = ["count_at", "heads", "kv_heads", "pairs", "turned_heads", "scale_count", "scale_period"]


@triton.jit(do_not_specialize=[*_COUNTS, "keys_as_values", "normed", "rotation_stride", "windowed"])
def _prepare(
    table: tl.tensor,
    count_at: tl.tensor,
    qkv: tl.tensor,
    stride: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    head_dim: tl.tensor,
    keys_as_values: tl.tensor,
    weights: tl.tensor,
    normed: tl.tensor,
    epsilon: tl.tensor,
    rotations: tl.tensor,
    rotation_stride: tl.tensor,
    pairs: tl.tensor,
    turned_heads: tl.tensor,
    scales: tl.tensor,
    scale_count: tl.tensor,
    scale_period: tl.tensor,
    queries: tl.tensor,
    query_stride: tl.tensor,
    cache: tl.tensor,
    windowed: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
) -> None:
    count = tl.load(table + count_at)
    if tl.program_id(0) * HEADS < count * (heads + kv_heads):
        index, d = (tl.program_id(0) * HEADS + tl.arange(0, HEADS))[:, None], tl.arange(0, D)[None, :]
        source, head = index // (heads + kv_heads), index % (heads + kv_heads)
        is_row, row = source < count, source
        if count_at == batch.OUTPUTS:
            row = tl.load(table + tl.load(table + batch.OUTPUTS_AT) + source, mask=is_row, other=0)
        fields = table + batch.HEADER + row * batch.ROW_FIELDS
        is_live, is_key = is_row & (d < head_dim), head >= heads
        turns, partner = is_row & (head < turned_heads) & (d < 2 * pairs), partners_of(d, pairs)

        vectors = qkv + source.to(tl.int64) * stride + head * head_dim
        own_weights = weights + tl.where(is_key, head_dim, 0)
        x = tl.load(vectors + d, mask=is_live, other=0.0).to(tl.float32)
        partners = tl.load(vectors + partner, mask=turns, other=0.0).to(tl.float32)
        factor = tl.where((normed & tl.where(is_key, 2, 1)) != 0, inverse_rms(x, head_dim, epsilon), 1.0)
        x = x * factor * tl.load(own_weights + d, mask=is_live, other=0.0)
        partners = partners * factor * tl.load(own_weights + partner, mask=turns, other=0.0)
        x = turn(x, partners, rotations + source * rotation_stride, d, pairs, turns)

        kind = cache.dtype.element_ty
        period = tl.load(fields + batch.POSITION, mask=is_row, other=0) // scale_period
        scaled = x * tl.load(scales + tl.minimum(period, scale_count - 1))
        targets = queries + row.to(tl.int64) * query_stride + head * head_dim + d
        tl.store(targets, scaled.to(kind), mask=is_live & (head < heads))

        is_cached, apart = is_live & is_key, kv_heads * head_dim
        values = tl.load(vectors + (1 - keys_as_values) * apart + d, mask=is_cached, other=0.0).to(tl.float32)
        values *= tl.where((normed & 4) != 0, inverse_rms(values, head_dim, epsilon), 1.0)
        values = (values * tl.load(weights + 2 * head_dim + d, mask=d < head_dim, other=0.0)).to(kind).to(tl.float32)
        # A row gives weight 0 to the later rows of its tile, which must not turn into NaN. So no value in the cache
        # is infinite, and its key takes the fault to the rows that do see it.
        is_sound = tl.sum(values * 0.0, 1)[:, None] == 0.0
        slot = tl.load(fields + batch.SLOT + windowed, mask=is_row, other=0).to(tl.int64)
        keys = cache + slot * 2 * apart + (head - heads) * head_dim + d
        tl.store(keys, tl.where(is_sound, x, float("nan")).to(kind), mask=is_cached)
        tl.store(keys + apart, tl.where(is_sound, values, 0.0).to(kind), mask=is_cached)
