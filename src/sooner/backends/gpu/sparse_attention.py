"""Attention of each row to a list of slots of its own, as if those were its whole text."""

import torch
import triton
import triton.language as tl

from sooner.backends.base import KvSpec
from sooner.backends.gpu import batch
from sooner.backends.gpu.batch import MOST_FANNED_ROWS
from sooner.backends.gpu.heads import head_tile
from sooner.backends.gpu.indexer import Groups, count_chosen
from sooner.backends.gpu.launch import Launch
from sooner.backends.gpu.softmax import SPLIT, Tile, finish, partial_at, sum_runs

_QUERIES = 16
"""The fewest that a product takes. They are heads of one row."""


def attend_to_chosen(
    table: torch.Tensor,
    programs: int,
    queries: torch.Tensor,
    chosen: torch.Tensor,
    cache: torch.Tensor,
    partials: torch.Tensor,
    spec: KvSpec,
    groups: Groups,
    tile: Tile,
) -> Launch:
    group = spec.heads // spec.kv_heads
    grid = (spec.kv_heads, triton.cdiv(programs, spec.kv_heads), triton.cdiv(group, _QUERIES))
    sizes = (queries.stride(0), chosen.stride(0), group, spec.head_dim, *groups, *_room(partials, groups))
    options = tile._replace(queries=_QUERIES).options
    return Launch(_attend_to_chosen, grid, table, queries, chosen, cache, partials, *sizes, **options)


def fold_chosen(
    table: torch.Tensor,
    rows: int,
    partials: torch.Tensor,
    sinks: torch.Tensor,
    out: torch.Tensor,
    spec: KvSpec,
    groups: Groups,
) -> Launch:
    tile, group = head_tile(spec.head_dim), spec.heads // spec.kv_heads
    sizes = (out.stride(0), spec.heads, group, spec.head_dim, *groups, *_room(partials, groups), *tile)
    return Launch(_fold_chosen, (triton.cdiv(rows * spec.heads, tile[0]),), table, partials, sinks, out, *sizes)


def _room(partials: torch.Tensor, groups: Groups) -> tuple[int, int, int]:
    """For partial sums; the most runs of a row; and up to how many rows each run goes to a program of its own."""
    runs = triton.cdiv(groups.most_tokens, batch.SPLIT)
    return len(partials), runs, min(len(partials) // runs, MOST_FANNED_ROWS)


_COUNTS = ["group", "lowest", "size", "wanted", "room", "runs", "most_fanned"]


@triton.jit(do_not_specialize=_COUNTS)
def _attend_to_chosen(
    table: tl.tensor,
    queries: tl.tensor,
    chosen: tl.tensor,
    cache: tl.tensor,
    partials: tl.tensor,
    stride: tl.tensor,
    chosen_stride: tl.tensor,
    group: tl.tensor,
    head_dim: tl.tensor,
    lowest: tl.tensor,
    size: tl.tensor,
    wanted: tl.tensor,
    room: tl.tensor,
    runs: tl.tensor,
    most_fanned: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    D: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    kv_head, kv_heads, rows = tl.program_id(0), tl.num_programs(0), tl.load(table + batch.ROWS)
    first_query, parts = tl.program_id(2) * QUERIES, tl.where(rows <= most_fanned, runs, 1)
    head = kv_head * group + tl.minimum(first_query + tl.arange(0, QUERIES), group - 1)
    span, zeros = runs // parts * SPLIT, tl.zeros_like(head)
    for number in range(tl.program_id(1), rows * parts, tl.num_programs(1)):
        row, begin = (number // parts).to(tl.int64), number % parts * span
        fields = table + batch.HEADER + row * batch.ROW_FIELDS
        end = tl.minimum(count_chosen(tl.load(fields + batch.POSITION), lowest, size, wanted), begin + span)
        if begin < end:
            sum_runs(
                queries + row * stride + head * head_dim,
                zeros,
                zeros + end - 1,
                begin,
                end,
                0,
                chosen + row * chosen_stride,
                table + tl.load(fields + batch.PAGES_AT),
                cache + kv_head * head_dim,
                kv_heads,
                head_dim,
                partial_at(partials, room, number, kv_head * group + first_query, group, D),
                group - first_query,
                KEYS,
                D,
                CHUNK,
            )


@triton.jit(do_not_specialize=["heads", *_COUNTS])
def _fold_chosen(
    table: tl.tensor,
    partials: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    head_dim: tl.tensor,
    lowest: tl.tensor,
    size: tl.tensor,
    wanted: tl.tensor,
    room: tl.tensor,
    runs: tl.tensor,
    most_fanned: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
) -> None:
    rows = tl.load(table + batch.ROWS)
    if tl.program_id(0) * HEADS < rows * heads:
        index, parts = tl.program_id(0) * HEADS + tl.arange(0, HEADS), tl.where(rows <= most_fanned, runs, 1)
        row, head = tl.minimum(index // heads, rows - 1), index % heads
        position = tl.load(table + batch.HEADER + row * batch.ROW_FIELDS + batch.POSITION)
        counts = tl.minimum(tl.cdiv(count_chosen(position, lowest, size, wanted), SPLIT), parts)
        partial = partial_at(partials, room, row * parts, head, group, D)
        targets = out + row.to(tl.int64) * stride + head * head_dim
        counts = tl.where(index < rows * heads, counts, 0)
        finish(partial, counts, tl.zeros_like(head) + group, tl.load(sinks + head), targets, head_dim, D)
