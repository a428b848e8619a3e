"""The matrix product, with its bias, gate and residual.

The weights are the tall operand and the rows the narrow one, so a few rows waste little of the tensor cores. A sum is
cut into runs by the matrix's shape alone, and the runs are added from first to last. One program may do that as it
goes; or each run has a program, and the last of those to finish adds them up. The bits are the same.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sooner.backends.base import PRODUCT, Gate
from sooner.backends.gpu.gates import apply_gate, gate_arguments
from sooner.backends.gpu.launch import Launch, dot
from sooner.backends.gpu.layouts import CODE_DEPTH, FLOAT_DEPTH, PANEL
from sooner.backends.gpu.packing import Packed
from sooner.backends.gpu.tiles import MOST_PARTIALS, Schedule
from sooner.backends.gpu.widening import weight_tile

_PANEL, _FLOAT_DEPTH, _CODE_DEPTH = map(tl.constexpr, (PANEL, FLOAT_DEPTH, CODE_DEPTH))
_STORES, _MAY_ADD, _GATES = map(tl.constexpr, range(3))
_NEIGHBOURS = 8
"""So many tiles of rows take the same weights at about the same time, and meet in the L2 cache."""
_LONGEST_AXIS = 65535


def padded(width: int) -> int:
    return width + -width % FLOAT_DEPTH


class Operands(NamedTuple):
    x: torch.Tensor
    """Padded with zeros."""
    out: torch.Tensor
    meets: Gate | bool = False
    """What is in `out` already is the partner of this gate, or is added if True."""


class Counted(NamedTuple):
    """The first `table[count_at]` rows."""

    table: torch.Tensor
    count_at: int
    most: int


class Grouped(NamedTuple):
    """Each expert's own rows."""

    counts: torch.Tensor
    members: torch.Tensor
    """(places, experts): rows of `out`."""
    sharers: int
    """So many neighbouring rows of `out` have one row of `x`."""
    most: int


class Workspace(NamedTuple):
    """Where the programs of a sum's runs meet."""

    partials: torch.Tensor
    arrivals: torch.Tensor
    """For each tile. They are zero between launches."""

    @classmethod
    def on(cls, device: torch.device) -> "Workspace":
        arrivals = torch.zeros(MOST_PARTIALS // (16 * PANEL), dtype=torch.int32, device=device)
        return cls(torch.empty(MOST_PARTIALS, device=device), arrivals)


def multiply(band: Packed, operands: Operands, rows: Counted | Grouped, how: Schedule, shared: Workspace) -> Launch:
    (x, out, meets), spec, tile = operands, band.spec, how.tile
    which: tuple[object, ...]
    if isinstance(rows, Counted):
        which, experts = (rows.table, rows.count_at, None, 0, 0), 0
        row_tiles, neighbours = triton.cdiv(rows.most, tile.rows), _NEIGHBOURS
    else:
        which = (rows.counts, spec.experts, rows.members, rows.members.stride(0), rows.sharers)
        experts = max(triton.next_power_of_2(spec.experts), 128)
        row_tiles = min(rows.most, (rows.most + spec.experts * (tile.rows - 1)) // tile.rows)
        # Low tiles seldom share an expert, and those that turn out to have no rows had better come last.
        neighbours = 1 if tile.rows < PANEL else _NEIGHBOURS
    neighbours = max(min(neighbours, row_tiles), triton.cdiv(row_tiles, _LONGEST_AXIS))
    grid = (neighbours, triton.cdiv(band.columns, tile.columns), triton.cdiv(row_tiles, neighbours) * how.spread)
    if isinstance(meets, Gate):
        gate, ending = meets, _GATES
    else:
        gate, ending = spec.gate or PRODUCT, _MAY_ADD if tile.folds and not (spec.gated or experts) else _STORES
    folds = how.spread == 1 and how.run_steps < band.steps
    return Launch(
        _multiply,
        grid,
        *(*which, x, x.stride(0), padded(spec.inputs), out, out.stride(0), spec.outputs),
        *(band.weights, band.weights.shape[1], band.weights.shape[3], band.bias),
        *(band.steps, how.run_steps, how.spread, *shared, int(meets is True), *gate_arguments(gate)),
        *(*band.layout.constants, spec.gated, experts, tile.rows, tile.columns),
        *(folds, tile.folds and not (folds or experts), ending.value),
        num_warps=tile.warps,
        num_stages=tile.stages,
        # The assembler may spill to make room for another program, even where shared memory has none.
        maxnreg=255 if band.layout.chip.shared_bytes < 100 << 10 else None,
    )


@triton.jit(
    do_not_specialize=["count_at", "member_stride", "sharers", "panel_count", "steps", "run_steps", "spread", "adds"]
)
def _multiply(
    counts: tl.tensor,
    count_at: tl.tensor,
    members: tl.tensor,
    member_stride: tl.tensor,
    sharers: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    x_width: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    outputs: tl.tensor,
    weights: tl.tensor,
    panel_count: tl.tensor,
    step_size: tl.tensor,
    bias: tl.tensor,
    steps: tl.tensor,
    run_steps: tl.tensor,
    spread: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    adds: tl.tensor,
    gate: tl.tensor,
    sharpness: tl.tensor,
    limit: tl.tensor,
    BITS: tl.constexpr,
    DEALT: tl.constexpr,
    KIND: tl.constexpr,
    LEVELS: tl.constexpr,
    PLANES: tl.constexpr,
    GATED: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FOLDS: tl.constexpr,
    MAY_SPREAD: tl.constexpr,
    ENDING: tl.constexpr,
) -> None:
    """With EXPERTS, `count_at` is their number."""
    DEPTH: tl.constexpr = _CODE_DEPTH if BITS else _FLOAT_DEPTH
    row_tile, run = tl.program_id(2) // spread * tl.num_programs(0) + tl.program_id(0), tl.program_id(2) % spread
    if EXPERTS:
        expert, first, count = _find_expert(counts, count_at, row_tile, EXPERTS, ROWS)
    else:
        expert, first, count = 0, row_tile * ROWS, tl.load(counts + count_at)
    if first < count:
        rows = first + tl.arange(0, ROWS)
        is_live, sources = rows < count, rows
        if EXPERTS:
            rows = tl.load(members + rows.to(tl.int64) * member_stride + expert, mask=is_live, other=0)
            sources = rows // sharers
        own = tl.arange(0, COLUMNS)
        columns = expert * panel_count * _PANEL + tl.program_id(1) * COLUMNS + own
        panels, biases = weights + (columns // _PANEL).to(tl.int64) * steps * step_size, tl.load(bias + columns)
        values = (x + sources.to(tl.int64) * x_stride)[:, None] + tl.arange(0, DEPTH)[None, :]

        total, sums = tl.zeros((COLUMNS, ROWS), tl.float32), tl.zeros((COLUMNS, ROWS), tl.float32)
        begin, run_end = run * run_steps, (run + 1) * run_steps
        end = steps if FOLDS else tl.minimum(run_end, steps)
        tl.assume(begin < end)  # Otherwise ptxas makes Hopper wait for each instruction's result.
        for step in range(begin, end):
            tile = weight_tile(panels + step * step_size, own % _PANEL, BITS, DEALT, KIND, LEVELS, PLANES)
            is_read = is_live[:, None] & (tl.arange(0, DEPTH) + step * DEPTH < x_width)[None, :]
            inputs = tl.load(values + step * DEPTH, mask=is_read, other=0.0)
            sums = dot(tile.to(inputs.dtype), tl.trans(inputs), sums)
            if FOLDS:  # noqa: SIM102
                if step + 1 == run_end:
                    total, sums, run_end = total + sums, tl.zeros_like(sums), run_end + run_steps
        total += sums

        if MAY_SPREAD:  # noqa: SIM102
            if spread > 1:
                number = row_tile * tl.num_programs(1) + tl.program_id(1)
                total, is_last = _meet(total, is_live, partials, arrivals + number, number * spread, run, spread)
                is_live &= is_last
        total += biases[:, None]
        if GATED:
            gates, partners = tl.split(tl.permute(tl.reshape(total, (COLUMNS // 2, 2, ROWS)), (0, 2, 1)))
            results = apply_gate(gates, partners, gate, sharpness, limit)
        else:
            results = total
        places = tl.program_id(1) * results.shape[0] + tl.arange(0, results.shape[0])
        targets = (out + rows.to(tl.int64) * out_stride)[None, :] + places[:, None]
        is_written = is_live[None, :] & (places < outputs)[:, None]
        if ENDING == _MAY_ADD:
            results += tl.load(targets, mask=is_written & (adds != 0), other=0.0)
        elif ENDING == _GATES:
            results = apply_gate(results, tl.load(targets, mask=is_written).to(tl.float32), gate, sharpness, limit)
        tl.store(targets, results.to(out.dtype.element_ty), mask=is_written)


@triton.jit
def _find_expert(
    counts: tl.tensor, experts: tl.tensor, row_tile: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The experts take the tiles in turn. Gives this one's, its first place, and that expert's count, or else 0."""
    numbers = tl.arange(0, EXPERTS)
    tiles = tl.cdiv(tl.load(counts + numbers, mask=numbers < experts, other=0), ROWS)
    is_before = tl.cumsum(tiles, 0) <= row_tile
    expert = tl.sum(is_before.to(tl.int32))
    first = (row_tile - tl.sum(tl.where(is_before, tiles, 0))) * ROWS
    return expert, first, tl.load(counts + expert, mask=expert < experts, other=0)


@triton.jit
def _meet(
    total: tl.tensor,
    is_live: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    first_slot: tl.tensor,
    run: tl.tensor,
    runs: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Leaves one run's sums, and tells whether it was the last to. If so, gives the sums of all."""
    SIZE: tl.constexpr = total.shape[0] * total.shape[1]
    AT_ONCE: tl.constexpr = 8 if SIZE <= 2048 else 2 if SIZE <= 8192 else 1
    within = tl.arange(0, total.shape[0])[:, None] + total.shape[0] * tl.arange(0, total.shape[1])[None, :]
    slots = partials + first_slot * SIZE + within
    tl.store(slots + run * SIZE, total, mask=is_live[None, :])
    tl.debug_barrier()  # One thread announces the stores of all.
    is_last = tl.atomic_add(arrivals, 1, sem="acq_rel") == runs - 1
    if is_last:
        tl.store(arrivals, 0)
        total = tl.zeros_like(total)
        for first in range(0, runs, AT_ONCE):
            for later in tl.static_range(AT_ONCE):
                is_read = is_live[None, :] & (first + later < runs)
                total += tl.load(slots + (first + later) * SIZE, mask=is_read, other=0.0, cache_modifier=".cg")
    return total, is_last
