"""Top-k, top-p and min-p on the device, by bisection, as csrc/kernels/sampling.h defines them."""

import math

import triton
import triton.language as tl

# A draw's fields, as 32-bit words. `find_cuts` fills in the last three: the filters keep the logits above FLOOR,
# and those equal to it from token FIRST_TIED on.
ROW, TEMPERATURE, TOP_K, TOP_P, MIN_P, KEY_LOW, KEY_HIGH, FLOOR, FIRST_TIED, TOP, DRAW_FIELDS = map(
    tl.constexpr, range(11)
)
RUN = tl.constexpr(8192)
INFINITY = tl.constexpr(math.inf)


@triton.jit
def load_float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def load_run(row: tl.tensor, tokens: tl.tensor, vocab_size: tl.tensor) -> tl.tensor:
    """NaN becomes +inf, which no maximum passes over."""
    values = tl.load(row + tokens, mask=tokens < vocab_size, other=-INFINITY)
    return tl.where(values == values, values, INFINITY)


@triton.jit
def is_kept(draw: tl.tensor, values: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    floor = load_float(draw + FLOOR)
    return (values > floor) | ((values == floor) & (tokens >= tl.load(draw + FIRST_TIED)))


@triton.jit
def _survey(row: tl.tensor, vocab_size: tl.tensor, level: tl.tensor, top: tl.tensor, sharpness: tl.tensor) -> tl.tensor:
    """The weight of the values from `level` up, how many equal it, the least of them, and the greatest of the rest."""
    weight, ties = tl.zeros((RUN,), tl.float32), tl.zeros((RUN,), tl.int32)
    above, below = tl.full((RUN,), INFINITY, tl.float32), tl.full((RUN,), -INFINITY, tl.float32)
    for first in range(0, vocab_size, RUN):
        values = load_run(row, first + tl.arange(0, RUN), vocab_size)
        counts = (values >= level) & (values > -INFINITY)
        weight += tl.where(counts, tl.exp((values - top) * sharpness), 0.0)
        ties += (values == level).to(tl.int32)
        above = tl.minimum(above, tl.where(counts, values, INFINITY))
        below = tl.maximum(below, tl.where(counts, -INFINITY, values))
    return tl.sum(weight), tl.sum(ties), tl.min(above), tl.max(below)


@triton.jit
def _find_edge(
    row: tl.tensor, vocab_size: tl.tensor, low: tl.tensor, top: tl.tensor, sharpness: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """The value at which the weights, from the top down, reach `wanted`. Both bounds jump to values that occur."""
    high = top
    while low < high:
        middle = low * 0.5 + high * 0.5
        weight, _, above, below = _survey(row, vocab_size, tl.where(middle > low, middle, high), top, sharpness)
        low, high = tl.where(weight >= wanted, above, low), tl.where(weight >= wanted, high, below)
    return low


@triton.jit
def _nth_equal(row: tl.tensor, vocab_size: tl.tensor, value: tl.tensor, skipped: tl.tensor) -> tl.tensor:
    token, seen = 0, 0
    for first in range(0, vocab_size, RUN):
        tokens = first + tl.arange(0, RUN)
        equal = (load_run(row, tokens, vocab_size) == value).to(tl.int32)
        token += tl.sum(tl.where(seen + tl.cumsum(equal, 0) == skipped + 1, tokens * equal, 0))
        seen += tl.sum(equal)
    return token


@triton.jit(do_not_specialize=["logits", "stride", "vocab_size"])
def find_cuts(draws: tl.tensor, logits: tl.tensor, stride: tl.tensor, vocab_size: tl.tensor) -> None:
    draw = draws + tl.program_id(0) * DRAW_FIELDS
    row = logits + tl.load(draw + ROW).to(tl.int64) * stride
    temperature, top_k = load_float(draw + TEMPERATURE), tl.load(draw + TOP_K)
    top_p, min_p = load_float(draw + TOP_P), load_float(draw + MIN_P)
    tops = tl.full((RUN,), -INFINITY, tl.float32)
    for first in range(0, vocab_size, RUN):
        tops = tl.maximum(tops, load_run(row, first + tl.arange(0, RUN), vocab_size))
    top = tl.max(tops)
    tl.store(draw + TOP, top.to(tl.int32, bitcast=True))

    if (tl.abs(top) < INFINITY) & (temperature > 0):
        floor, first_tied, sharpness = load_float(draw + FLOOR), 0, 1.0 / temperature
        if (top_k > 0) & (top_k < vocab_size):
            _weight, _ties, lowest, _below = _survey(row, vocab_size, floor, top, 0.0)
            floor = _find_edge(row, vocab_size, lowest, top, 0.0, top_k.to(tl.float32))
        if top_p < 1:
            mass, _ties, lowest, _below = _survey(row, vocab_size, floor, top, sharpness)
            floor = _find_edge(row, vocab_size, lowest, top, sharpness, top_p * mass)
            weight, ties, lowest, _below = _survey(row, vocab_size, floor, top, sharpness)
            spare = tl.floor((weight - top_p * mass) / tl.exp((floor - top) * sharpness))
            if (ties > 1) & (spare >= 1):
                first_tied = _nth_equal(row, vocab_size, floor, tl.minimum(spare, ties - 1.0).to(tl.int32))
        least = top + temperature * tl.log(min_p)
        tl.debug_barrier()  # Every warp has read the old floor.
        tl.store(draw + FLOOR, tl.maximum(floor, least).to(tl.int32, bitcast=True))
        tl.store(draw + FIRST_TIED, tl.where(least > floor, 0, first_tied))


@triton.jit
def _kept_weights(draw: tl.tensor, row: tl.tensor, tokens: tl.tensor, vocab_size: tl.tensor) -> tl.tensor:
    values = load_run(row, tokens, vocab_size)
    weights = tl.exp((values - load_float(draw + TOP)) / load_float(draw + TEMPERATURE))
    return tl.where(is_kept(draw, values, tokens), weights, 0.0)


@triton.jit(do_not_specialize=["logits", "stride", "vocab_size", "width"])
def distribute(
    draws: tl.tensor, logits: tl.tensor, stride: tl.tensor, vocab_size: tl.tensor, probs: tl.tensor, width: tl.tensor
) -> None:
    """Each draw's distribution, `width` wide; NaN where nothing can be drawn. Temperatures must be positive."""
    draw = draws + tl.program_id(0) * DRAW_FIELDS
    row = logits + tl.load(draw + ROW).to(tl.int64) * stride
    masses = tl.zeros((RUN,), tl.float32)
    for first in range(0, vocab_size, RUN):
        masses += _kept_weights(draw, row, first + tl.arange(0, RUN), vocab_size)
    mass = tl.sum(masses)
    for first in range(0, width, RUN):
        tokens = first + tl.arange(0, RUN)
        targets = probs + tl.program_id(0).to(tl.int64) * width + tokens
        tl.store(targets, _kept_weights(draw, row, tokens, vocab_size) / mass, mask=tokens < width)
