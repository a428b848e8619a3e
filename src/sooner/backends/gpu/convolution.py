"""Causal convolutions. Each row finds its own inputs, so all rows run at once, whether of text or of a tree.

A slot holds the inputs that the taps still reach, the latest first. A row of the trail holds one guess's input.
"""

import torch
import triton
import triton.language as tl

from sooner.backends.base import Convolution, ConvolutionShape
from sooner.backends.gpu import batch, walks
from sooner.backends.gpu.launch import Launch
from sooner.backends.gpu.state_memory import StatePlace, locate

_HEIGHT, _STRIP = tl.constexpr(64), tl.constexpr(32)
"""A program owns a strip of channels for the whole batch, so no other reads the states that it writes."""


def floats(shape: ConvolutionShape) -> tuple[int, int]:
    """In a slot, and in a row of the trail."""
    return (shape.taps - 1) * shape.channels, shape.channels


def convolve(table: torch.Tensor, place: StatePlace, x: torch.Tensor, spec: Convolution, out: torch.Tensor) -> Launch:
    """The weights are on the device as (taps, channels), with a bias. Further columns are copied."""
    taps, channels = spec.weights.shape
    grid, sizes = (triton.cdiv(x.shape[1], _STRIP.value),), (x.shape[1], channels, taps, _ages(taps), spec.activates)
    return Launch(_convolve, grid, table, *place, x, spec.weights, spec.bias, out, *sizes)


def fold(
    folds: torch.Tensor, place: StatePlace, shape: ConvolutionShape, layers: int, steps: tuple[int, int]
) -> Launch:
    """For so many layers, whose places lie `steps` apart."""
    grid = (triton.cdiv(shape.channels, _STRIP.value), layers)
    return Launch(_fold_inputs, grid, folds, *place, *steps, *shape, _ages(shape.taps))


def _ages(taps: int) -> int:
    return int(triton.next_power_of_2(taps - 1))


@triton.jit
def _before(tokens: tl.tensor, token: tl.tensor, is_live: tl.tensor) -> tl.tensor:
    """Token -1 - i is input i of the slot."""
    return tl.load(tokens + token * walks.TOKEN_FIELDS + walks.BEFORE, mask=is_live & (token >= 0), other=token - 1)


@triton.jit
def _kept_inputs(
    tokens: tl.tensor,
    token: tl.tensor,
    is_kept: tl.tensor,
    state: tl.tensor,
    trail: tl.tensor,
    trail_floats: tl.tensor,
    columns: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Of tokens that are not rows of the batch."""
    row = tl.load(tokens + token * walks.TOKEN_FIELDS + walks.TOKEN_TRAIL, mask=is_kept & (token >= 0), other=0)
    inputs = tl.where(token < 0, state + (-1 - token) * CHANNELS, trail + row.to(tl.int64) * trail_floats)
    return tl.load(inputs + columns, mask=is_kept & (columns < CHANNELS), other=0.0)


@triton.jit
def _save_inputs(
    part: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    states: tl.tensor,
    trail: tl.tensor,
    slot_floats: tl.tensor,
    trail_floats: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    AGES: tl.constexpr,
) -> None:
    """A tile holds whole states, so each is read before it is overwritten."""
    columns, tokens = tl.program_id(0) * _STRIP + tl.arange(0, _STRIP)[None, :], part + walks.HEADER
    is_channel, end = columns < CHANNELS, tl.load(part + walks.SAVES) * AGES
    for first in range(0, end, _HEIGHT):
        line = first + tl.arange(0, _HEIGHT)[:, None]
        age, save = line % AGES, part + tl.load(part + walks.SAVES_AT) + line // AGES * walks.SAVE_FIELDS
        is_live = (line < end) & (age < TAPS - 1)
        token = tl.load(save + walks.SAVED_TOKEN, mask=is_live, other=0)
        target = tl.load(save + walks.SAVED_SLOT, mask=is_live, other=0).to(tl.int64)
        slot = tl.load(tokens + token * walks.TOKEN_FIELDS + walks.TOKEN_SLOT, mask=is_live, other=0).to(tl.int64)
        for step in range(TAPS - 2):
            token = tl.where(step < age, _before(tokens, token, is_live), token)
        state, is_row = states + slot * slot_floats, is_live & (token >= 0) & (token < rows)
        values = _kept_inputs(tokens, token, is_live & ~is_row, state, trail, trail_floats, columns, CHANNELS)
        if x is not None:
            fresh = tl.load(x + token.to(tl.int64) * WIDTH + columns, mask=is_row & is_channel, other=0.0)
            values = tl.where(is_row, fresh.to(tl.float32), values)
        tl.debug_barrier()
        tl.store(states + target * slot_floats + age * CHANNELS + columns, values, mask=is_live & is_channel)


@triton.jit
def _convolve(
    table: tl.tensor,
    addresses: tl.tensor,
    state_at: tl.tensor,
    trail_at: tl.tensor,
    slot_floats: tl.tensor,
    trail_floats: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    AGES: tl.constexpr,
    ACTIVATES: tl.constexpr,
) -> None:
    rows, part = tl.load(table + batch.ROWS), table + tl.load(table + batch.STATES_AT)
    states, trail = locate(addresses, state_at, trail_at)
    columns, tokens = tl.program_id(0) * _STRIP + tl.arange(0, _STRIP)[None, :], part + walks.HEADER
    is_channel = columns < CHANNELS
    for first in range(0, rows, _HEIGHT):
        row = first + tl.arange(0, _HEIGHT)[:, None]
        is_live, fields, cells = row < rows, tokens + row * walks.TOKEN_FIELDS, row.to(tl.int64) * WIDTH + columns
        own = tl.load(x + cells, mask=is_live & (columns < WIDTH), other=0.0).to(tl.float32)
        state = states + tl.load(fields + walks.TOKEN_SLOT, mask=is_live, other=0).to(tl.int64) * slot_floats
        kept_in = tl.load(fields + walks.TOKEN_TRAIL, mask=is_live, other=-1)
        sums = tl.load(bias + columns, mask=is_channel, other=0.0)
        sums += own * tl.load(weights + (TAPS - 1) * CHANNELS + columns, mask=is_channel, other=0.0)
        token = row
        for age in range(TAPS - 1):
            token = _before(tokens, token, is_live)
            is_row = is_live & (token >= 0) & (token < rows)
            fresh = tl.load(x + token.to(tl.int64) * WIDTH + columns, mask=is_row & is_channel, other=0.0)
            old = _kept_inputs(tokens, token, is_live & ~is_row, state, trail, trail_floats, columns, CHANNELS)
            weight = tl.load(weights + (TAPS - 2 - age) * CHANNELS + columns, mask=is_channel, other=0.0)
            sums += tl.where(is_row, fresh.to(tl.float32), old) * weight
        if ACTIVATES:
            sums = sums / (1.0 + tl.exp(-sums))
        tl.store(trail + kept_in.to(tl.int64) * trail_floats + columns, own, mask=(kept_in >= 0) & is_channel)
        tl.store(out + cells, tl.where(is_channel, sums, own), mask=is_live & (columns < WIDTH))
    if tl.program_id(0) * _STRIP < CHANNELS:
        _save_inputs(part, x, rows, states, trail, slot_floats, trail_floats, WIDTH, CHANNELS, TAPS, AGES)


@triton.jit
def _fold_inputs(
    folds: tl.tensor,
    addresses: tl.tensor,
    state_at: tl.tensor,
    trail_at: tl.tensor,
    slot_floats: tl.tensor,
    trail_floats: tl.tensor,
    state_step: tl.tensor,
    trail_step: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    AGES: tl.constexpr,
) -> None:
    layer = tl.program_id(1).to(tl.int64)
    states, trail = locate(addresses, state_at + layer * state_step, trail_at + layer * trail_step)
    _save_inputs(folds, None, 0, states, trail, slot_floats, trail_floats, 0, CHANNELS, TAPS, AGES)
