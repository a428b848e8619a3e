"""The gated delta rule. One warp keeps a strip of a head's state in registers, and a request's tokens pass through it.

A slot holds each head's state as (values, keys). A guess leaves in the trail its unit keys, the change that it makes to
each column, and its decays. So to fold it in takes no sum, and gives the same bits however a kernel is laid out.
"""

import torch
import triton
import triton.language as tl

from sooner.backends.base import DeltaRule, DeltaShape
from sooner.backends.gpu import batch, walks
from sooner.backends.gpu.gates import apply_gate, gate_arguments
from sooner.backends.gpu.launch import Launch
from sooner.backends.gpu.state_memory import StatePlace, locate

_WARP_FLOATS = 1024
_FOLD_WARPS = 4
_GATED_HEADS = tl.constexpr(8)


def floats(shape: DeltaShape) -> tuple[int, int]:
    """In a slot, and in a row of the trail."""
    values = shape.value_heads * shape.value_dim
    return values * shape.key_dim, shape.key_heads * shape.key_dim + values + shape.value_heads


def walk(
    table: torch.Tensor,
    warps: int,
    place: StatePlace,
    shape: DeltaShape,
    x: torch.Tensor,
    rates: torch.Tensor,
    spec: DeltaRule,
    out: torch.Tensor,
) -> Launch:
    """Gives each head's q'S. About so many warps share the requests, however many there are."""
    strips, *tile = _strips(shape, _WARP_FLOATS)
    tensors = (x, rates, spec.decay_rates, spec.step_biases, out)
    sizes = (x.stride(0), rates.stride(0), out.stride(0), shape.key_dim**-0.5, *shape, *tile)
    return Launch(_walk, (strips, max(warps // strips, 1)), table, *place, *tensors, *sizes, num_warps=1)


def gate(
    table: torch.Tensor,
    rows: int,
    shape: DeltaShape,
    heads: torch.Tensor,
    x: torch.Tensor,
    spec: DeltaRule,
    out: torch.Tensor,
) -> Launch:
    """Normalises what `walk` gave, and applies the gates at the end of `x`."""
    gates_at = 2 * shape.key_heads * shape.key_dim + shape.value_heads * shape.value_dim
    sizes = (x.stride(0), out.stride(0), gates_at, shape.value_heads, shape.value_dim)
    grid, width = (rows, triton.cdiv(shape.value_heads, _GATED_HEADS.value)), triton.next_power_of_2(shape.value_dim)
    return Launch(_gate_heads, grid, table, heads, x, *spec.norm, *gate_arguments(spec.gate), out, *sizes, width)


def fold(
    folds: torch.Tensor, count: int, place: StatePlace, shape: DeltaShape, layers: int, steps: tuple[int, int]
) -> Launch:
    """For `count` requests and so many layers, whose places lie `steps` apart."""
    strips, *tile = _strips(shape, _FOLD_WARPS * _WARP_FLOATS)
    grid = (count * strips, layers)
    return Launch(_fold_changes, grid, folds, *place, *steps, *shape, *tile, num_warps=_FOLD_WARPS)


def _strips(shape: DeltaShape, most_floats: int) -> tuple[int, int, int]:
    """How many all heads have, and the columns and keys of one."""
    keys = int(triton.next_power_of_2(shape.key_dim))
    columns = max(min(most_floats // keys, int(triton.next_power_of_2(shape.value_dim))), 1)
    return shape.value_heads * -(-shape.value_dim // columns), columns, keys


@triton.jit
def _strip_indices(
    head: tl.tensor,
    strip: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """Among all heads' keys, their values and the cells of their states; then the mask of each."""
    k, columns = tl.arange(0, KEYS), strip * COLUMNS + tl.arange(0, COLUMNS)
    keys, values = head // (HEADS // KEY_HEADS) * KEY_DIM + k, head * VALUE_DIM + columns
    is_key, is_value = k < KEY_DIM, (columns < VALUE_DIM) | (VALUE_DIM % COLUMNS == 0)
    cells, is_cell = values[:, None] * KEY_DIM + k[None, :], is_value[:, None] & is_key[None, :]
    return keys, values, cells, is_key, is_value, is_cell


@triton.jit
def _advance(state: tl.tensor, key: tl.tensor, change: tl.tensor, decay: tl.tensor) -> tl.tensor:
    return tl.fma(change[:, None], key[None, :], state * decay)


@triton.jit
def _walk(
    table: tl.tensor,
    addresses: tl.tensor,
    state_at: tl.tensor,
    trail_at: tl.tensor,
    slot_floats: tl.tensor,
    trail_floats: tl.tensor,
    x: tl.tensor,
    rates: tl.tensor,
    decay_rates: tl.tensor,
    step_biases: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    rates_stride: tl.tensor,
    out_stride: tl.tensor,
    query_scale: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    STRIPS: tl.constexpr = (VALUE_DIM + COLUMNS - 1) // COLUMNS
    ALL_KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    head, strip = tl.program_id(0) // STRIPS, tl.program_id(0) % STRIPS
    keys, values, cells, is_key, is_value, is_cell = _strip_indices(
        head, strip, KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM, COLUMNS, KEYS
    )
    keeps_keys = (strip == 0) & (head % (HEADS // KEY_HEADS) == 0)

    part = table + tl.load(table + batch.STATES_AT)
    states, trail = locate(addresses, state_at, trail_at)
    decay_rate, step_bias = tl.load(decay_rates + head), tl.load(step_biases + head)
    visits = part + tl.load(part + walks.VISITS_AT)
    for number in range(tl.program_id(1), tl.load(part + walks.WALKS), tl.num_programs(1)):
        fields = part + tl.load(part + walks.WALKS_AT) + number * walks.WALK_FIELDS
        own = states + tl.load(fields + walks.SLOT).to(tl.int64) * slot_floats
        first, end = tl.load(fields + walks.FIRST), tl.load(fields + walks.END)
        state = tl.load(own + cells, mask=is_cell, other=0.0)

        # Each step waits for the last, so its inputs are fetched one step ahead, and the number of their row two.
        row = tl.load(visits + first * walks.VISIT_FIELDS + walks.ROW)
        next_row = tl.load(visits + tl.minimum(first + 1, end - 1) * walks.VISIT_FIELDS + walks.ROW)
        source = tl.maximum(row, 0).to(tl.int64)
        inputs, own_rates = x + source * x_stride, rates + source * rates_stride + head
        next_query, next_key, next_value, next_strength, next_step = _inputs(
            inputs, own_rates, keys, values, is_key, is_value, ALL_KEYS, HEADS
        )
        for index in range(first, end):
            query, key, value, strength, step = next_query, next_key, next_value, next_strength, next_step
            visit = visits + index * walks.VISIT_FIELDS
            kept_in, snapshot = tl.load(visit + walks.TRAIL), tl.load(visit + walks.SNAPSHOT)
            flags = tl.load(visit + walks.FLAGS)
            later_row = tl.load(visits + tl.minimum(index + 2, end - 1) * walks.VISIT_FIELDS + walks.ROW)
            source = tl.maximum(next_row, 0).to(tl.int64)
            inputs, own_rates = x + source * x_stride, rates + source * rates_stride + head
            next_query, next_key, next_value, next_strength, next_step = _inputs(
                inputs, own_rates, keys, values, is_key, is_value, ALL_KEYS, HEADS
            )

            if (flags & walks.RESTARTS) != 0:
                tl.debug_barrier()
                state = tl.load(own + cells, mask=is_cell, other=0.0)
            step += step_bias
            decay = tl.exp(-decay_rate * tl.where(step < 20.0, tl.log(1.0 + tl.exp(step)), step))
            # No sum waits for another: lengths are divided out afterwards, and the result comes from the state before
            # the token, which a leaf then need not change.
            to_unit = tl.rsqrt(tl.sum(key * key) + 1e-6)
            change = (value - decay * to_unit * tl.sum(state * key[None, :], 1)) * (1.0 / (1.0 + tl.exp(-strength)))
            result = decay * tl.sum(state * query[None, :], 1) + tl.sum(query * key) * to_unit * change
            result *= tl.rsqrt(tl.sum(query * query) + 1e-6) * query_scale
            key *= to_unit
            tl.store(out + row.to(tl.int64) * out_stride + values, result, mask=is_value & (row >= 0))

            if kept_in >= 0:
                kept = trail + kept_in.to(tl.int64) * trail_floats
                kept_decay = kept + ALL_KEYS + HEADS * VALUE_DIM + head
                if row >= 0:
                    tl.store(kept + keys, key, mask=is_key & keeps_keys)
                    tl.store(kept + ALL_KEYS + values, change, mask=is_value)
                    tl.store(kept_decay, decay, mask=strip == 0)
                else:
                    key, decay = tl.load(kept + keys, mask=is_key, other=0.0), tl.load(kept_decay)
                    change = tl.load(kept + ALL_KEYS + values, mask=is_value, other=0.0)
            if (flags & walks.ADVANCES) != 0:
                state = _advance(state, key, change, decay)
            if snapshot >= 0:
                tl.store(states + snapshot.to(tl.int64) * slot_floats + cells, state, mask=is_cell)
            if (flags & walks.STORES) != 0:
                tl.debug_barrier()  # In a narrow tile, several threads have read the same element.
                tl.store(own + cells, state, mask=is_cell)
            row, next_row = next_row, later_row


@triton.jit
def _inputs(
    x: tl.tensor,
    rates: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    is_key: tl.tensor,
    is_value: tl.tensor,
    ALL_KEYS: tl.constexpr,
    HEADS: tl.constexpr,
) -> tl.tensor:
    query, key = tl.load(x + keys, mask=is_key, other=0.0), tl.load(x + ALL_KEYS + keys, mask=is_key, other=0.0)
    value = tl.load(x + 2 * ALL_KEYS + values, mask=is_value, other=0.0)
    return query, key, value, tl.load(rates), tl.load(rates + HEADS)


@triton.jit
def _gate_heads(
    table: tl.tensor,
    heads: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    epsilon: tl.tensor,
    kind: tl.tensor,
    sharpness: tl.tensor,
    limit: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    stride: tl.tensor,
    gates_at: tl.tensor,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(table + batch.ROWS):
        head, d = tl.program_id(1) * _GATED_HEADS + tl.arange(0, _GATED_HEADS)[:, None], tl.arange(0, WIDTH)[None, :]
        columns, is_live = head * VALUE_DIM + d, (head < HEADS) & (d < VALUE_DIM)
        values = tl.load(heads + row * stride + columns, mask=is_live, other=0.0)
        gates = tl.load(x + row * x_stride + gates_at + columns, mask=is_live, other=0.0)
        values *= tl.rsqrt(tl.sum(values * values, 1) / VALUE_DIM + epsilon)[:, None]
        gated = apply_gate(gates, values * tl.load(weights + d, mask=d < VALUE_DIM, other=0.0), kind, sharpness, limit)
        tl.store(out + row * stride + columns, gated.to(out.dtype.element_ty), mask=is_live)


@triton.jit
def _fold_changes(
    folds: tl.tensor,
    addresses: tl.tensor,
    state_at: tl.tensor,
    trail_at: tl.tensor,
    slot_floats: tl.tensor,
    trail_floats: tl.tensor,
    state_step: tl.tensor,
    trail_step: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    STRIPS: tl.constexpr = (VALUE_DIM + COLUMNS - 1) // COLUMNS
    ALL_KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    head, strip, layer = tl.program_id(0) // STRIPS % HEADS, tl.program_id(0) % STRIPS, tl.program_id(1).to(tl.int64)
    keys, values, cells, is_key, is_value, is_cell = _strip_indices(
        head, strip, KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM, COLUMNS, KEYS
    )

    states, trail = locate(addresses, state_at + layer * state_step, trail_at + layer * trail_step)
    fields = folds + tl.load(folds + walks.WALKS_AT) + tl.program_id(0) // (STRIPS * HEADS) * walks.WALK_FIELDS
    own = states + tl.load(fields + walks.SLOT).to(tl.int64) * slot_floats
    visits, state = folds + tl.load(folds + walks.VISITS_AT), tl.load(own + cells, mask=is_cell, other=0.0)
    for index in range(tl.load(fields + walks.FIRST), tl.load(fields + walks.END)):
        visit = visits + index * walks.VISIT_FIELDS
        kept, snapshot = (
            trail + tl.load(visit + walks.TRAIL).to(tl.int64) * trail_floats,
            tl.load(visit + walks.SNAPSHOT),
        )
        key, decay = tl.load(kept + keys, mask=is_key, other=0.0), tl.load(kept + ALL_KEYS + HEADS * VALUE_DIM + head)
        state = _advance(state, key, tl.load(kept + ALL_KEYS + values, mask=is_value, other=0.0), decay)
        if snapshot >= 0:
            tl.store(states + snapshot.to(tl.int64) * slot_floats + cells, state, mask=is_cell)
    tl.debug_barrier()
    tl.store(own + cells, state, mask=is_cell)
