"""Paged attention for chunks, chains and trees. Jobs only decide which program does which part of a row's one sum."""

import torch
import triton
import triton.language as tl

from sooner.backends.base import KvSpec, Reach
from sooner.backends.gpu import batch
from sooner.backends.gpu.heads import head_tile
from sooner.backends.gpu.launch import Launch
from sooner.backends.gpu.softmax import SPLIT, Tile, finish, partial_at, sum_runs

_FAR = tl.constexpr(2**30)


def attend(
    table: torch.Tensor,
    count_at: int,
    programs: int,
    queries: torch.Tensor,
    cache: torch.Tensor,
    partials: torch.Tensor,
    spec: KvSpec,
    reach: Reach,
    tile: Tile,
) -> Launch:
    """About `programs` programs share the jobs, however many there are. `spec` has the heads of the queries."""
    # An odd number, or jobs of one row would fall to a few programs whenever another job has several blocks.
    grid = (spec.kv_heads, triton.cdiv(programs, spec.kv_heads) | 1)
    sizes = (queries.stride(0), spec.heads // spec.kv_heads, spec.head_dim, int(spec.window > 0), *_limits(reach))
    return Launch(_attend, grid, table, count_at, queries, cache, partials, len(partials), *sizes, **tile.options)


def fold_runs(
    table: torch.Tensor,
    count_at: int,
    rows: int,
    partials: torch.Tensor,
    sinks: torch.Tensor,
    out: torch.Tensor,
    spec: KvSpec,
    reach: Reach,
) -> Launch:
    """A head without a sink has one of -inf."""
    tile = head_tile(spec.head_dim)
    sizes = (out.stride(0), spec.heads, spec.heads // spec.kv_heads, spec.head_dim, *_limits(reach), *tile)
    grid = (triton.cdiv(rows * spec.heads, tile[0]),)
    return Launch(_fold_runs, grid, table, count_at, partials, len(partials), sinks, out, *sizes)


def _limits(reach: Reach) -> tuple[int, int, int]:
    return min(reach.window, _FAR.value) or _FAR.value, reach.first_position, int(reach.looks_ahead)


@triton.jit
def _seen_by(fields: tl.tensor, window: tl.tensor, lowest: tl.tensor, looks_ahead: tl.tensor) -> tl.tensor:
    """The first position and the last."""
    position = tl.load(fields + batch.POSITION)
    lower = tl.maximum(position + 1 - window, tl.minimum(lowest, position))
    return lower, tl.where(looks_ahead != 0, tl.minimum(tl.load(fields + batch.LAST), position + window - 1), position)


@triton.jit(do_not_specialize=["count_at", "room", "group", "windowed", "window", "lowest", "looks_ahead"])
def _attend(
    table: tl.tensor,
    count_at: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    partials: tl.tensor,
    room: tl.tensor,
    stride: tl.tensor,
    group: tl.tensor,
    head_dim: tl.tensor,
    windowed: tl.tensor,
    window: tl.tensor,
    lowest: tl.tensor,
    looks_ahead: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    D: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    kv_head, kv_heads = tl.program_id(0), tl.num_programs(0)
    blocks = tl.cdiv(tl.load(table + batch.TALLEST) * group, QUERIES)
    for number in range(tl.program_id(1), tl.load(table + batch.JOBS) * blocks, tl.num_programs(1)):
        job = table + tl.load(table + batch.JOBS_AT) + number // blocks * batch.JOB_FIELDS
        first_row, first_query = tl.load(job + batch.FIRST_ROW), number % blocks * QUERIES
        query, count = first_query + tl.arange(0, QUERIES), tl.load(job + batch.HEIGHT) * group
        is_live = query < count
        row, head = first_row + tl.where(is_live, query // group, 0), kv_head * group + query % group
        fields = table + batch.HEADER + row * batch.ROW_FIELDS
        is_live &= (tl.load(fields + batch.IS_OUTPUT) != 0) | (count_at == batch.ROWS)
        lower, upper = _seen_by(fields, window, lowest, looks_ahead)
        begin = tl.maximum(tl.load(job + batch.BEGIN), tl.min(tl.where(is_live, lower, _FAR)))
        end = tl.minimum(tl.load(job + batch.END), tl.max(upper) + 1)
        if begin < end:
            leader = table + batch.HEADER + first_row * batch.ROW_FIELDS
            index = tl.load(job + batch.PARTIAL) + first_query // group
            sum_runs(
                queries + row.to(tl.int64) * stride + head * head_dim,
                lower,
                upper,
                begin,
                end,
                tl.load(leader + batch.IN_ORDER),
                table + tl.load(leader + batch.PATH_AT),
                table + tl.load(leader + batch.PAGES_AT + windowed),
                cache + kv_head * head_dim,
                kv_heads,
                head_dim,
                partial_at(partials, room, index, kv_head * group + first_query % group, group, D),
                count - first_query,
                KEYS,
                D,
                CHUNK,
            )


@triton.jit(do_not_specialize=["count_at", "room", "heads", "group", "window", "lowest", "looks_ahead"])
def _fold_runs(
    table: tl.tensor,
    count_at: tl.tensor,
    partials: tl.tensor,
    room: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    head_dim: tl.tensor,
    window: tl.tensor,
    lowest: tl.tensor,
    looks_ahead: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
) -> None:
    count = tl.load(table + count_at) * heads
    if tl.program_id(0) * HEADS < count:
        index = tl.program_id(0) * HEADS + tl.arange(0, HEADS)
        target, head = tl.where(index < count, index // heads, 0), index % heads
        row = target
        if count_at == batch.OUTPUTS:
            row = tl.load(table + tl.load(table + batch.OUTPUTS_AT) + target)
        fields = table + batch.HEADER + row * batch.ROW_FIELDS
        # Only the runs of which a row sees something have been summed.
        lower, upper = _seen_by(fields, window, lowest, looks_ahead)
        joined = tl.load(fields + batch.LAST) // SPLIT + 1 - tl.load(fields + batch.PARTIALS)
        first, last = tl.maximum(lower // SPLIT - joined, 0), tl.maximum(upper // SPLIT - joined, 0)
        step = tl.load(fields + batch.PARTIAL_STEP)
        partial = partial_at(partials, room, tl.load(fields + batch.FIRST_PARTIAL) + first * step, head, group, D)
        counts = tl.where(index < count, last + 1 - first, 0)
        targets = out + target.to(tl.int64) * stride + head * head_dim
        finish(partial, counts, step * group, tl.load(sinks + head), targets, head_dim, D)
