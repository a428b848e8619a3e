"""Drawing and ranking tokens on the device, with the noise that sampling/noise.py defines."""

import triton
import triton.language as tl

from sooner.backends.gpu.filters import (
    DRAW_FIELDS,
    INFINITY,
    KEY_HIGH,
    KEY_LOW,
    ROW,
    TEMPERATURE,
    is_kept,
    load_float,
    load_run,
)

CHUNK = tl.constexpr(4096)
"""Tokens that one program ranks."""
MAX_CHUNKS = tl.constexpr(512)
_LAST_UNIFORM = tl.constexpr(1 - 2**-24)


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def noise_bits(draw: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    low = tl.load(draw + KEY_LOW).to(tl.uint32, bitcast=True)
    high = tl.load(draw + KEY_HIGH).to(tl.uint32, bitcast=True)
    return _scramble(_scramble(tokens.to(tl.uint32) * 0x9E3779B9 + low) ^ high)


@triton.jit
def gumbel(bits: tl.tensor) -> tl.tensor:
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) / 4294967296.0, _LAST_UNIFORM)
    # Large noise comes from small numbers, which 1 - u would round away; this is the series of -ln(1 - u).
    ratio = uniform / (2.0 - uniform)
    square = ratio * ratio
    series = 2.0 * ratio * (1.0 + square * (1.0 / 3 + square * (1.0 / 5 + square * (1.0 / 7 + square / 9))))
    return -tl.log(tl.where(uniform < 0.25, series, -tl.log(1.0 - uniform)))


@triton.jit(do_not_specialize=["logits", "stride", "vocab_size", "count"])
def rank_chunks(
    draws: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    vocab_size: tl.tensor,
    count: tl.tensor,
    sharpness: tl.tensor,
    handicap: tl.tensor,
    scores: tl.tensor,
    leaders: tl.tensor,
    masses: tl.tensor,
) -> None:
    """The best `count` noisy scores of each chunk. Tokens that the filters drop get `handicap` in place of noise."""
    draw = draws + tl.program_id(0) * DRAW_FIELDS
    tokens = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    values = load_run(logits + tl.load(draw + ROW).to(tl.int64) * stride, tokens, vocab_size)
    temperature = load_float(draw + TEMPERATURE)
    if temperature > 0:
        values += temperature * tl.where(is_kept(draw, values, tokens), gumbel(noise_bits(draw, tokens)), handicap)
    chunk = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    tl.store(masses + chunk, tl.sum(tl.where(values > -INFINITY, tl.exp((values - tl.max(values)) * sharpness), 0.0)))
    for place in range(count):
        best = tl.max(values)
        token = tl.min(tl.where(values == best, tokens, vocab_size))
        tl.store(scores + chunk * count + place, best)
        tl.store(leaders + chunk * count + place, token)
        values = tl.where(tokens == token, -INFINITY, values)


@triton.jit(do_not_specialize=["chunks", "count", "tokens", "probs"])
def merge_chunks(
    scores: tl.tensor,
    leaders: tl.tensor,
    masses: tl.tensor,
    chunks: tl.tensor,
    count: tl.tensor,
    sharpness: tl.tensor,
    tokens: tl.tensor,
    probs: tl.tensor,
) -> None:
    """Each draw's best tokens and their softmax; -1 and 0 where there is none."""
    own = tl.arange(0, MAX_CHUNKS)
    chunk = tl.program_id(0) * chunks + own
    tops = tl.load(scores + chunk * count, mask=own < chunks, other=-INFINITY)
    top = tl.max(tops)
    mass = tl.sum(tl.load(masses + chunk, mask=own < chunks, other=0.0) * tl.exp((tops - top) * sharpness))
    taken = tl.zeros((MAX_CHUNKS,), tl.int32)
    for place in range(count):
        heads = tl.load(scores + chunk * count + taken, mask=own < chunks, other=-INFINITY)
        best = tl.max(heads)
        is_winner = own == tl.min(tl.where(heads == best, own, MAX_CHUNKS))
        token = tl.sum(tl.load(leaders + chunk * count + taken, mask=is_winner, other=0))
        exists = (top < INFINITY) & (best > -INFINITY)
        tl.store(tokens + tl.program_id(0) * count + place, tl.where(exists, token, -1))
        tl.store(
            probs + tl.program_id(0) * count + place, tl.where(exists, tl.exp((best - top) * sharpness) / mass, 0.0)
        )
        taken += is_winner.to(tl.int32)
