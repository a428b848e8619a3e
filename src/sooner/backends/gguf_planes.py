"""Splits the rarer GGUF types into codes and planes. csrc/kernels/repack.cpp reads the common ones in place.

Each function takes a row for each block, and gives its codes, then its planes in the order of the format's.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray

from sooner.backends.block_formats import BlockFormat
from sooner.backends.gguf_types import GGUF_FORMATS

_Array = NDArray[Any]
_Planes = tuple[_Array, ...]


def split_planes(format: BlockFormat, raw: torch.Tensor) -> dict[str, torch.Tensor]:
    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format.name]]
    with np.errstate(invalid="ignore"):  # A scale that is NaN stays so.
        arrays = _SPLITS[format.name](raw.numpy().reshape(-1, block_bytes))
    types = {"codes": torch.uint8} | {name: plane.dtype for name, plane in format.planes.items()}
    return {
        name: torch.from_numpy(np.ascontiguousarray(array)).reshape(len(raw), -1).to(dtype)
        for (name, dtype), array in zip(types.items(), arrays, strict=True)
    }


def _fields(words: _Array, bits: int, count: int, run: int = 1) -> _Array:
    """Of each `run` words, all the lowest fields of `bits`, then all the next, and so on."""
    runs = np.ascontiguousarray(words).reshape(len(words), -1, run)
    return np.stack([runs >> bits * field & (1 << bits) - 1 for field in range(count)], axis=2).reshape(len(words), -1)


def _half(blocks: _Array, at: int = 0) -> _Array:
    return blocks[:, at : at + 2].view(np.float16)


def _fraction(scales: _Array, divisor: int) -> _Array:
    return scales.astype(np.float32) / divisor


@cache
def _grid(name: str) -> _Array:
    """For each point of a type's grid, its codes in the bytes of one word. IQ1's stand for eight times it, less one."""
    kind = getattr(gguf.quants, name)
    kind.init_grid()
    levels = kind.grid[0, 0] * 8 - 1 if name.startswith("IQ1") else kind.grid[0, 0]
    codes = (levels[..., None] == np.array(GGUF_FORMATS[name].table)).argmax(axis=-1).astype(np.uint8)
    return np.frombuffer(codes.tobytes(), np.uint64 if codes.shape[1] == 8 else np.uint32)


_BITS_AS_BYTES = np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little").view(np.uint64)


def _signed(name: str, points: _Array, signs: _Array) -> _Array:
    """A byte of signs covers eight codes, and a sign is a code's highest bit."""
    codes = np.ascontiguousarray(_grid(name)[points]).view(np.uint64)
    return np.ascontiguousarray(codes | _BITS_AS_BYTES[signs] << GGUF_FORMATS[name].bits - 1).view(np.uint8)


def _with_parity(signs: _Array) -> _Array:
    return np.asarray(signs | (np.bitwise_count(signs) & 1) << 7)


def _q2_k(b: _Array) -> _Planes:
    return _fields(b[:, 16:80], 2, 4, 32), _half(b, 80), b[:, :16] & 15, _half(b, 82), b[:, :16] >> 4


def _q3_k(b: _Array) -> _Planes:
    subscales = _fields(b[:, 96:104], 4, 2, 8) | _fields(b[:, 104:108], 2, 4, 4) << 4
    codes = _fields(b[:, 32:96], 2, 4, 32) | _fields(b[:, :32], 1, 8, 32) << 2
    return codes, _half(b, 108), subscales.view(np.int8) - 32


def _iq3_s(b: _Array) -> _Planes:
    points = b[:, 2:66] | _fields(b[:, 66:74], 1, 8).astype(np.uint16) << 8
    return _signed("IQ3_S", points, b[:, 74:106]), _half(b), 2 * _fields(b[:, 106:], 4, 2) + 1


def _iq3_xxs(b: _Array) -> _Planes:
    words = b[:, 66:].view(np.uint32)
    codes = _signed("IQ3_XXS", b[:, 2:66], _with_parity(_fields(words, 7, 4)))
    return codes, _fraction(_half(b), 4), (2 * (words >> 28) + 1).astype(np.int8)


def _iq2_s(b: _Array) -> _Planes:
    points = b[:, 2:34] | _fields(b[:, 66:74], 2, 4).astype(np.uint16) << 8
    return _signed("IQ2_S", points, b[:, 34:66]), _fraction(_half(b), 8), 2 * _fields(b[:, 74:], 4, 2) + 1


def _iq2_xs(b: _Array) -> _Planes:
    words = b[:, 2:66].view(np.uint16)
    codes = _signed("IQ2_XS", words & 511, _with_parity(words >> 9))
    return codes, _fraction(_half(b), 8), 2 * _fields(b[:, 66:], 4, 2) + 1


def _iq2_xxs(b: _Array) -> _Planes:
    points, words = b[:, 2:].view(np.uint32)[:, ::2], b[:, 2:].view(np.uint32)[:, 1::2]
    codes = _signed("IQ2_XXS", _fields(points, 8, 4), _with_parity(_fields(words, 7, 4)))
    return codes, _fraction(_half(b), 8), (2 * (words >> 28) + 1).astype(np.int8)


def _iq1_m(b: _Array) -> _Planes:
    """The second half of IQ1's table lies above the grid, and the first below it."""
    words, high = b[:, 48:].view(np.uint16), _fields(b[:, 32:48], 4, 2)
    scales = np.bitwise_or.reduce(words >> 12 << np.arange(0, 16, 4, dtype=np.uint16), axis=1).view(np.float16)
    codes = _signed("IQ1_M", b[:, :32] | (high & 7).astype(np.uint16) << 8, (high < 8) * 255)
    return codes, _fraction(scales, 8), (2 * _fields(words, 3, 4) + 1).astype(np.int8)


def _iq1_s(b: _Array) -> _Planes:
    words = b[:, 34:].view(np.uint16)
    codes = _signed("IQ1_S", b[:, 2:34] | _fields(words, 3, 4) << 8, (words < 0x8000).repeat(4, axis=1) * 255)
    return codes, _fraction(_half(b), 8), (2 * (words >> 12 & 7) + 1).astype(np.int8)


def _tq2_0(b: _Array) -> _Planes:
    return _fields(b[:, :64], 2, 4, 32), _half(b, 64)


def _tq1_0(b: _Array) -> _Planes:
    """A byte is a fraction of 256, whose digits in base three are the codes."""
    runs = ((b[:, :32], 5), (b[:, 32:48], 5), (b[:, 48:52], 4))
    fractions = np.concatenate([run * np.uint8(3**digit) for run, digits in runs for digit in range(digits)], axis=1)
    return (fractions > 85).view(np.uint8) + (fractions > 170), _half(b, 52)


def _nvfp4(b: _Array) -> _Planes:
    scales = gguf.quants.NVFP4.ue4m3_to_fp32(np.arange(256, dtype=np.uint8)).astype(np.float16)
    return _fields(b[:, 4:], 4, 2, 8), scales[b[:, :4]]


_SPLITS: dict[str, Callable[[_Array], _Planes]] = {
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "IQ3_S": _iq3_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ2_S": _iq2_s,
    "IQ2_XS": _iq2_xs,
    "IQ2_XXS": _iq2_xxs,
    "IQ1_M": _iq1_m,
    "IQ1_S": _iq1_s,
    "TQ2_0": _tq2_0,
    "TQ1_0": _tq1_0,
    "NVFP4": _nvfp4,
}
