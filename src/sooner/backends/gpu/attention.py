"""Paged attention for chunks, chains and trees.

A row's keys are taken in tiles aligned to their logical positions, wherever they are stored, and the tiles in runs
that are folded from first to last. Jobs only decide which program does which part of that one sum.
"""

import math

import torch
import triton
import triton.language as tl

from sooner.backends.base import KvSpec, Norm, Reach
from sooner.backends.gpu import batch
from sooner.backends.gpu.launch import Launch, dot
from sooner.cache.pages import PAGE_TOKENS

_HEADS = tl.constexpr(8)
"""That one program rotates, or folds."""
_SPLIT, _PAGE = tl.constexpr(batch.SPLIT), tl.constexpr(PAGE_TOKENS)
_NOTHING = tl.constexpr(-math.inf)


def block_queries(spec: KvSpec) -> int:
    """The (row, head) pairs that share one read of the keys and values."""
    return max(32, int(triton.next_power_of_2(spec.heads // spec.kv_heads)))


def partial_width(spec: KvSpec) -> int:
    """For each head, a run's weighted values, then its largest score and the sum of its weights."""
    return spec.heads * (_dimensions(spec) + 2)


def write_cache(
    table: torch.Tensor,
    rows: int,
    qkv: torch.Tensor,
    rotations: torch.Tensor,
    cache: torch.Tensor,
    spec: KvSpec,
    heads: int,
    norms: tuple[Norm, Norm] | None,
) -> Launch:
    """Rotates `heads` queries in place, and puts the keys and values in one layer's `cache`."""
    weights = (norms[0].weight, norms[1].weight, norms[1].epsilon) if norms else (None, None, 0.0)
    sizes = (qkv.stride(0), rotations.stride(0), heads, spec.kv_heads, spec.head_dim, _dimensions(spec) // 2)
    grid = (rows, triton.cdiv(heads + spec.kv_heads, _HEADS.value))
    return Launch(
        _write_cache, grid, table, qkv, rotations, cache, *weights, *sizes[:2], int(spec.window > 0), *sizes[2:]
    )


def attend(
    table: torch.Tensor,
    programs: int,
    qkv: torch.Tensor,
    cache: torch.Tensor,
    partials: torch.Tensor,
    spec: KvSpec,
    reach: Reach,
    scale: float,
) -> Launch:
    """About `programs` programs share the jobs, however many there are."""
    dimensions, scale = _dimensions(spec), math.log2(math.e) * scale
    keys = 64 if dimensions * spec.dtype.itemsize <= 256 else 32
    sizes = (qkv.stride(0), spec.heads // spec.kv_heads, spec.head_dim, scale)
    limits = (min(reach.window, 2**30) or 2**30, reach.first_position, int(reach.looks_ahead), int(spec.window > 0))
    grid, tile = (triton.cdiv(programs, spec.kv_heads), spec.kv_heads), (block_queries(spec), keys, dimensions)
    return Launch(_attend, grid, table, qkv, cache, partials, *sizes, *limits, *tile, num_stages=2)


def fold_runs(table: torch.Tensor, rows: int, partials: torch.Tensor, out: torch.Tensor, spec: KvSpec) -> Launch:
    grid = (rows, triton.cdiv(spec.heads, _HEADS.value))
    return Launch(_fold_runs, grid, table, partials, out, out.stride(0), spec.heads, spec.head_dim, _dimensions(spec))


def _dimensions(spec: KvSpec) -> int:
    return max(16, int(triton.next_power_of_2(spec.head_dim)))


@triton.jit(do_not_specialize=["windowed", "heads", "kv_heads"])
def _write_cache(
    table: tl.tensor,
    qkv: tl.tensor,
    rotations: tl.tensor,
    cache: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    epsilon: tl.tensor,
    stride: tl.tensor,
    rotation_stride: tl.tensor,
    windowed: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    head_dim: tl.tensor,
    HALF: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if row < tl.load(table + batch.ROWS):
        half, d = head_dim // 2, tl.arange(0, HALF)[None, :]
        head = (tl.program_id(1) * _HEADS + tl.arange(0, _HEADS))[:, None]
        is_query, is_key = (head < heads) & (d < half), (head >= heads) & (head < heads + kv_heads) & (d < half)
        vectors = qkv + row * stride + head * head_dim + d
        first = tl.load(vectors, mask=is_query | is_key, other=0.0)
        second = tl.load(vectors + half, mask=is_query | is_key, other=0.0)
        if key_norm is not None:
            scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / head_dim + epsilon)[:, None]
            first *= scale * _either(head < heads, query_norm + d, key_norm + d, d < half)
            second *= scale * _either(head < heads, query_norm + half + d, key_norm + half + d, d < half)
        cosine = tl.load(rotations + row * rotation_stride + d, mask=d < half, other=0.0)
        sine = tl.load(rotations + row * rotation_stride + half + d, mask=d < half, other=0.0)
        first, second = first * cosine - second * sine, second * cosine + first * sine
        tl.debug_barrier()  # In a narrow tile, several threads have read the same element.
        tl.store(vectors, first, mask=is_query)
        tl.store(vectors + half, second, mask=is_query)

        # A row gives weight 0 to the later rows of its tile, which must not turn into NaN. So no value in the cache
        # is infinite, and its key takes the fault to the rows that do see it.
        kind = cache.dtype.element_ty
        low = tl.load(vectors + kv_heads * head_dim, mask=is_key, other=0.0).to(kind).to(tl.float32)
        high = tl.load(vectors + kv_heads * head_dim + half, mask=is_key, other=0.0).to(kind).to(tl.float32)
        is_sound = tl.sum(low * 0.0 + high * 0.0, 1)[:, None] == 0.0
        slot = tl.load(table + batch.HEADER + row * batch.ROW_FIELDS + batch.SLOT + windowed).to(tl.int64)
        keys = cache + (slot * 2 * kv_heads + head - heads) * head_dim + d
        tl.store(keys, tl.where(is_sound, first, float("nan")).to(kind), mask=is_key)
        tl.store(keys + half, second.to(kind), mask=is_key)
        tl.store(keys + kv_heads * head_dim, tl.where(is_sound, low, 0.0).to(kind), mask=is_key)
        tl.store(keys + kv_heads * head_dim + half, tl.where(is_sound, high, 0.0).to(kind), mask=is_key)


@triton.jit
def _either(condition: tl.tensor, these: tl.tensor, those: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.where(condition, tl.load(these, mask=mask, other=0.0), tl.load(those, mask=mask, other=0.0))


@triton.jit
def _no_keys(QUERIES: tl.constexpr, DIMENSIONS: tl.constexpr) -> tl.tensor:
    """The largest score, the sum of weights and the weighted values, before any key. Folding it changes no bit."""
    top, total = tl.full((QUERIES,), _NOTHING, tl.float32), tl.zeros((QUERIES,), tl.float32)
    return top, total, tl.zeros((QUERIES, DIMENSIONS), tl.float32)


@triton.jit
def _fold(
    top: tl.tensor, total: tl.tensor, sums: tl.tensor, run_top: tl.tensor, run_total: tl.tensor, run_sums: tl.tensor
) -> tl.tensor:
    new_top = tl.maximum(top, run_top)
    old, new = _weight(top, new_top), _weight(run_top, new_top)
    return new_top, total * old + run_total * new, sums * old[:, None] + run_sums * new[:, None]


@triton.jit
def _weight(score: tl.tensor, top: tl.tensor) -> tl.tensor:
    return tl.exp2(score - tl.where(top == _NOTHING, 0.0, top))


@triton.jit
def _partial_of(partials: tl.tensor, index: tl.tensor, head: tl.tensor, heads: tl.tensor, D: tl.constexpr) -> tl.tensor:
    return partials + (index.to(tl.int64) * heads + head) * (D + 2)


@triton.jit(do_not_specialize=["group", "window", "lowest", "looks_ahead", "windowed"])
def _attend(
    table: tl.tensor,
    qkv: tl.tensor,
    cache: tl.tensor,
    partials: tl.tensor,
    stride: tl.tensor,
    group: tl.tensor,
    head_dim: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    lowest: tl.tensor,
    looks_ahead: tl.tensor,
    windowed: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    D: tl.constexpr,
) -> None:
    kv_head, kv_heads, d = tl.program_id(1), tl.num_programs(1), tl.arange(0, D)[None, :]
    for number in range(tl.program_id(0), tl.load(table + batch.JOBS), tl.num_programs(0)):
        job = table + tl.load(table + batch.JOBS_AT) + number * batch.JOB_FIELDS
        first_row, query = tl.load(job + batch.FIRST_ROW), tl.arange(0, QUERIES)
        is_live = query < tl.load(job + batch.HEIGHT) * group
        row, head = first_row + tl.where(is_live, query // group, 0), kv_head * group + query % group
        rows = table + batch.HEADER + row * batch.ROW_FIELDS
        position = tl.load(rows + batch.POSITION)
        lower = tl.maximum(position + 1 - window, tl.minimum(lowest, position))
        upper = tl.where(looks_ahead != 0, tl.minimum(tl.load(rows + batch.LAST), position + window - 1), position)
        begin = tl.maximum(tl.load(job + batch.BEGIN), tl.min(lower) // KEYS * KEYS)
        end = tl.minimum(tl.load(job + batch.END), tl.max(upper) + 1)

        leader = table + batch.HEADER + first_row * batch.ROW_FIELDS
        in_order = tl.load(leader + batch.IN_ORDER)
        path, pages = table + tl.load(leader + batch.PATH_AT), table + tl.load(leader + batch.PAGES_AT + windowed)
        queries = tl.load(qkv + (row * stride + head * head_dim)[:, None] + d, mask=d < head_dim, other=0.0)
        queries = queries.to(cache.dtype.element_ty)

        top, total, sums = _no_keys(QUERIES, D)
        for run in range(begin // _SPLIT * _SPLIT, end, _SPLIT):
            run_top, run_total, run_sums = _no_keys(QUERIES, D)
            for first in range(tl.maximum(run, begin), tl.minimum(run + _SPLIT, end), KEYS):
                places = first + tl.arange(0, KEYS)
                is_scattered = (places >= in_order) & (places < end)
                slots = tl.where(is_scattered, tl.load(path + (places - in_order), mask=is_scattered, other=0), places)
                slots = tl.load(pages + slots // _PAGE, mask=places < end, other=0) * _PAGE + slots % _PAGE
                keys = cache + ((slots.to(tl.int64) * 2 * kv_heads + kv_head) * head_dim)[:, None] + d
                is_stored = (places < end)[:, None] & (d < head_dim)

                key_tile = tl.load(keys, mask=is_stored, other=0.0)
                scores = dot(queries, tl.trans(key_tile), tl.zeros((QUERIES, KEYS), tl.float32)) * scale
                is_seen = (places[None, :] >= lower[:, None]) & (places[None, :] <= upper[:, None])
                scores = tl.where(is_seen, scores, _NOTHING)
                new_top = tl.maximum(run_top, tl.max(scores, 1))
                old, weights = _weight(run_top, new_top), _weight(scores, new_top[:, None])
                values = tl.load(keys + kv_heads * head_dim, mask=is_stored, other=0.0)
                run_top, run_total = new_top, run_total * old + tl.sum(weights, 1)
                run_sums = dot(weights.to(values.dtype), values, run_sums * old[:, None])
            top, total, sums = _fold(top, total, sums, run_top, run_total, run_sums)

        index = tl.load(rows + batch.FIRST_PARTIAL) + tl.load(job + batch.ORDINAL)
        partial = _partial_of(partials, index, head, kv_heads * group, D)
        tl.store(partial[:, None] + d, sums, mask=is_live[:, None])
        tl.store(partial + D, top, mask=is_live)
        tl.store(partial + D + 1, total, mask=is_live)


@triton.jit(do_not_specialize=["heads"])
def _fold_runs(
    table: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    heads: tl.tensor,
    head_dim: tl.tensor,
    D: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if row < tl.load(table + batch.ROWS):
        head, d = tl.program_id(1) * _HEADS + tl.arange(0, _HEADS), tl.arange(0, D)[None, :]
        fields = table + batch.HEADER + row * batch.ROW_FIELDS
        first = tl.load(fields + batch.FIRST_PARTIAL)
        top, total, sums = _no_keys(_HEADS, D)
        for ordinal in range(tl.load(fields + batch.PARTIALS)):
            partial = _partial_of(partials, first + ordinal, tl.minimum(head, heads - 1), heads, D)
            run_sums = tl.load(partial[:, None] + d)
            top, total, sums = _fold(top, total, sums, tl.load(partial + D), tl.load(partial + D + 1), run_sums)
        result = (sums / total[:, None]).to(out.dtype.element_ty)
        targets = out + row * stride + head[:, None] * head_dim + d
        tl.store(targets, result, mask=(head < heads)[:, None] & (d < head_dim))
