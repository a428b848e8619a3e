"""Splits the common GGUF types into codes and planes on the device, so that the host only copies a file's bytes.

Each function takes a row for each block, and gives its codes, then its planes in the order of the format's.
"""

from collections.abc import Callable

import torch

from sooner.backends.blocks import Blocks

_Planes = tuple[torch.Tensor, ...]


def split_on(device: torch.device, rows: Blocks) -> dict[str, torch.Tensor]:
    """The arrays of `Blocks.from_planes`, whatever `rows` holds."""
    arrays, format = rows.arrays, rows.stored
    if "raw" in arrays and format.name in _SPLITS:
        block_bytes, split = _SPLITS[format.name]
        parts = split(arrays["raw"].to(device).reshape(-1, block_bytes))
        types = {"codes": torch.uint8} | {name: plane.dtype for name, plane in format.planes.items()}
        return {
            name: part.contiguous().view(dtype).view(len(rows), -1)
            for (name, dtype), part in zip(types.items(), parts, strict=True)
        }
    if "raw" in arrays:
        from sooner.backends.gguf_planes import split_planes

        arrays = split_planes(format, arrays["raw"])
    return {name: array.to(device) for name, array in arrays.items()}


def _fields(data: torch.Tensor, bits: int, run: int = 1) -> torch.Tensor:
    """Of each `run` bytes, all the lowest fields of `bits`, then all the next, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    return (data.reshape(len(data), -1, 1, run) >> shifts[:, None] & (1 << bits) - 1).flatten(1)


def _half(b: torch.Tensor, at: int = 0) -> torch.Tensor:
    return b[:, at : at + 2].clone(memory_format=torch.contiguous_format).view(torch.float16)


def _q8_0(b: torch.Tensor) -> _Planes:
    return b[:, 2:] ^ 128, _half(b)


def _q4_0(b: torch.Tensor) -> _Planes:
    return _fields(b[:, -16:], 4, 16), _half(b)


def _q5_0(b: torch.Tensor) -> _Planes:
    return _fields(b[:, -16:], 4, 16) | _fields(b[:, -20:-16], 1) << 4, _half(b)


def _q4_k(b: torch.Tensor) -> _Planes:
    early, late = b[:, 4:12], _fields(b[:, 12:16], 4, 4)
    sixes = torch.cat([(early & 63).view(-1, 2, 4), (late | early >> 6 << 4).view(-1, 2, 4)], dim=2)
    return _fields(b[:, -128:], 4, 32), _half(b), sixes[:, 0], _half(b, 2), sixes[:, 1]


def _q5_k(b: torch.Tensor) -> _Planes:
    codes, *planes = _q4_k(b)
    return codes | _fields(b[:, 16:48], 1, 32) << 4, *planes


def _q6_k(b: torch.Tensor) -> _Planes:
    return _fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4, _half(b, 208), b[:, 192:208]


def _iq4_xs(b: torch.Tensor) -> _Planes:
    return _fields(b[:, 8:], 4, 16), _half(b), (_fields(b[:, 4:8], 4) | _fields(b[:, 2:4], 2) << 4) - 32


_SPLITS: dict[str, tuple[int, Callable[[torch.Tensor], _Planes]]] = {
    "Q8_0": (34, _q8_0),
    "Q4_0": (18, _q4_0),
    "Q5_0": (22, _q5_0),
    # GGUF adds these minimums, where a layout subtracts them.
    "Q4_1": (20, lambda b: (*_q4_0(b), -_half(b, 2))),
    "Q5_1": (24, lambda b: (*_q5_0(b), -_half(b, 2))),
    "Q4_K": (144, _q4_k),
    "Q5_K": (176, _q5_k),
    "Q6_K": (210, _q6_k),
    "IQ4_NL": (18, _q4_0),
    "IQ4_XS": (136, _iq4_xs),
    "MXFP4": (17, lambda b: (_fields(b[:, 1:], 4, 16), b[:, :1])),
}
