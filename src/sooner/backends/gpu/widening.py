"""The kernels' function that reads a tile of any layout in layouts.py."""

import triton
import triton.language as tl

from sooner.backends.gpu.layouts import CODE_DEPTH, ENTRY_TYPES, FLOAT_DEPTH, LANES, PANEL, Levels

_PANEL, _FLOAT_DEPTH, _DEPTH, _LANES = map(tl.constexpr, (PANEL, FLOAT_DEPTH, CODE_DEPTH, LANES))
_EVEN, _E2M1, _E4M3, _TABLE = (tl.constexpr(kind.value) for kind in Levels)
_INT8, _EXPONENT, _FLOAT16, _BFLOAT16, _FLOAT32 = map(tl.constexpr, range(len(ENTRY_TYPES)))
_UNIT = tl.constexpr(2.0**22)
"""By so much, the largest factor falls short of making the least denormal number 1."""


@triton.jit
def weight_tile(
    step: tl.tensor,
    places: tl.tensor,
    BITS: tl.constexpr,
    DEALT: tl.constexpr,
    KIND: tl.constexpr,
    LEVELS: tl.constexpr,
    PLANES: tl.constexpr,
) -> tl.tensor:
    """(columns, depth), in float32 if it was quantised. Each column has a pointer to its step, and a place in that.

    Triton widens in the threads that multiply only if nothing but loads and constants go into it. With a `tl.arange`
    or a variable among them, the tile passes through shared memory, at five times the instructions.
    """
    if BITS == 0:
        tile = tl.load((step + places * _FLOAT_DEPTH)[:, None] + tl.arange(0, _FLOAT_DEPTH)[None, :])
    else:
        planes = step + _PANEL * _LANES * BITS + places
        zeros = _plane(planes, PLANES >> 64) if PLANES >> 64 else 0.0
        levels = _levels(step, places, zeros, BITS, DEALT, KIND, LEVELS)
        scales = _plane(planes, PLANES & 65535) * _UNIT * _plane(planes, PLANES >> 16 & 65535)
        if PLANES >> 32 & 65535:
            minimums = _plane(planes, PLANES >> 32 & 65535) * -1.0 * _plane(planes, PLANES >> 48 & 65535)
            tile = tl.fma(levels, scales, minimums)
        else:
            tile = levels * scales
    return tile


@triton.jit
def _levels(
    step: tl.tensor,
    places: tl.tensor,
    zeros: tl.tensor,
    BITS: tl.constexpr,
    DEALT: tl.constexpr,
    KIND: tl.constexpr,
    LEVELS: tl.constexpr,
) -> tl.tensor:
    """Less `zeros`, and divided by _UNIT. A code's bits are read as a denormal number: converting is far slower."""
    if KIND == _E2M1:  # Its table holds twice the numbers.
        levels = (_fragment(step, places, 4, DEALT, 28) >> 6 & -0x7E400000).to(tl.float32, bitcast=True) * 2.0**105
    elif KIND == _E4M3:
        levels = (_fragment(step, places, 8, DEALT, 24) >> 4 & -0x78100000).to(tl.float32, bitcast=True) * 2.0**98
    elif KIND == _EVEN:
        at = _starts(8 if BITS == 8 else 4 if BITS >= 4 else 2, DEALT) % 16  # So most need no shift.
        factors = ((254 - at) << 23).to(tl.float32, bitcast=True)
        codes = _codes(step, places, BITS, DEALT, at).to(tl.float32, bitcast=True)
        levels = tl.fma(codes, factors, (LEVELS - zeros) * (1 / _UNIT))
    else:
        shifts = _codes(step, places, BITS, DEALT, 3)
        entries = tl.full(shifts.shape, LEVELS % 2**64, tl.uint64)
        if BITS == 4:
            entries = tl.where(shifts < 64, entries, tl.full(shifts.shape, LEVELS // 2**64, tl.uint64))
        entry = (entries >> (shifts & 63).to(tl.uint64)).to(tl.int32) & 255
        levels = tl.fma(entry.to(tl.float32, bitcast=True), 2.0**127, -128 / _UNIT)
    return levels


@triton.jit
def _codes(step: tl.tensor, places: tl.tensor, BITS: tl.constexpr, DEALT: tl.constexpr, at: tl.tensor) -> tl.tensor:
    """Shifted left by `at`."""
    LOW: tl.constexpr = 8 if BITS == 8 else 4 if BITS >= 4 else 2
    codes = _fragment(step, places, LOW, DEALT, at) & (2**LOW - 1) * (1 << at)
    if BITS > LOW:
        high = _fragment(step + _PANEL * _LANES * LOW, places, BITS - LOW, DEALT, at + LOW)
        codes |= high & (2**BITS - 2**LOW) * (1 << at)
    return codes


@triton.jit
def _fragment(first: tl.tensor, places: tl.tensor, BITS: tl.constexpr, DEALT: tl.constexpr, at: tl.tensor) -> tl.tensor:
    """For each input, its word, shifted so that its field starts at bit `at`."""
    words = tl.load((first + places * (_LANES * BITS))[:, None] + tl.arange(0, _LANES * BITS)[None, :])
    words = tl.permute(tl.reshape(words, (places.shape[0], _LANES, BITS)), (0, 2, 1))[:, :, None, :, None]
    words = tl.broadcast_to(words, (places.shape[0], BITS, 32 // BITS // DEALT, _LANES, DEALT))
    starts = _starts(BITS, DEALT)
    return tl.reshape(words, (places.shape[0], _DEPTH)) << tl.maximum(at - starts, 0) >> tl.maximum(starts - at, 0)


@triton.jit
def _starts(BITS: tl.constexpr, DEALT: tl.constexpr) -> tl.tensor:
    """(1, depth): where each input's field starts in its word."""
    starts = tl.reshape(_count(32 // BITS) * BITS, (1, 32 // BITS // DEALT, 1, DEALT))
    return tl.reshape(tl.broadcast_to(starts, (BITS, 32 // BITS // DEALT, _LANES, DEALT)), (1, _DEPTH))


@triton.jit
def _plane(planes: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    """Each input's entry, or ones if it is absent. The eighths of a step may have different ones."""
    if PLANE == 0:
        entries = tl.full((planes.shape[0], 8), 1.0, tl.float32)
    else:
        FIRST: tl.constexpr = PLANE >> 9
        SIZE: tl.constexpr = PLANE >> 3 & 63
        TYPE: tl.constexpr = PLANE & 7
        WIDTH: tl.constexpr = 4 if TYPE == _FLOAT32 else 2 if TYPE >= _FLOAT16 else 1
        # Triton 3.6 has every thread repeat a load that is smaller than the program, so one word is loaded twice.
        WORDS: tl.constexpr = SIZE // 4 if SIZE > 4 else 2
        words = tl.load(planes[:, None] + ((tl.arange(0, WORDS) * SIZE // WORDS + FIRST) // 4 * _PANEL)[None, :])
        starts = tl.reshape((_count(8) * (SIZE // WIDTH) // 8 * WIDTH + FIRST) % 4 * 8, (1, WORDS, 8 // WORDS))
        bits = tl.reshape(words[:, :, None] >> starts, (planes.shape[0], 8))
        if TYPE == _INT8:
            entries = bits.to(tl.int8).to(tl.float32)
        elif TYPE == _EXPONENT:
            bits &= 255
            entries = tl.where(bits < 2, (bits + 1) << 21, (bits - 1) << 23).to(tl.float32, bitcast=True)
        elif TYPE == _FLOAT16:
            entries = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        else:
            entries = (bits << 32 - 8 * WIDTH).to(tl.float32, bitcast=True)
    return tl.reshape(
        tl.broadcast_to(entries[:, :, None], (planes.shape[0], 8, _DEPTH // 8)), (planes.shape[0], _DEPTH)
    )


@triton.jit
def _count(LENGTH: tl.constexpr) -> tl.tensor:
    """`tl.arange`, made of constants."""
    numbers = tl.zeros((1,), tl.int32)
    for bit in tl.static_range(5):
        if 2**bit < LENGTH:
            numbers = tl.reshape(tl.join(2 * numbers, 2 * numbers + 1), (2 << bit,))
    return numbers
