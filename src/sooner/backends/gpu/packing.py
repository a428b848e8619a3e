"""Packs matrices into the layouts of layouts.py. The work is done on the device."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch.nn import functional

from sooner.backends.base import MatrixSpec
from sooner.backends.block_formats import BlockFormat, MixedFormat, Plane
from sooner.backends.blocks import Blocks, Rows, dequantised
from sooner.backends.gpu.chips import Chip
from sooner.backends.gpu.gguf_planes import split_on
from sooner.backends.gpu.layouts import CODE_DEPTH, LANES, PANEL, Layout
from sooner.backends.quantise import BITS, GROUP, INT4, quantise_weights

WIDEST_TILE = 2 * PANEL
_ROUNDED = {
    torch.int8: BlockFormat("int8", "bits8", Plane(torch.bfloat16, GROUP)),
    INT4: BlockFormat("int4", "bits4", Plane(torch.bfloat16, GROUP)),
}


@dataclass(frozen=True)
class Packed:
    """Columns of one format. If they are gated, each gate's partner is the column after it."""

    spec: MatrixSpec
    layout: Layout
    weights: torch.Tensor
    """(experts, panels, steps, a step), padded with zeros."""
    bias: torch.Tensor
    """(experts, columns)"""

    @property
    def columns(self) -> int:
        return self.spec.outputs * (1 + self.spec.gated)

    @property
    def steps(self) -> int:
        return self.weights.shape[2]


@dataclass(frozen=True)
class GpuMatrix:
    spec: MatrixSpec
    bands: list[Packed]


def pack(
    spec: MatrixSpec, parts: Iterable[Rows], bias: torch.Tensor | None, device: torch.device, chip: Chip
) -> GpuMatrix:
    bands = [_empty(own, device, chip) for own in spec.bands]
    runs = [(band, half) for band in bands for half in range(1 + band.spec.gated)]
    starts = list(accumulate((band.spec.outputs for band, _ in runs), initial=0))
    if bias is not None:
        for (band, half), start in zip(runs, starts, strict=False):
            own = bias.view(spec.experts, -1)[:, start : start + band.spec.outputs]
            band.bias[:, half : band.columns : 1 + band.spec.gated] = own
    done = 0
    for part in parts:
        while len(part):
            expert, row = divmod(done, starts[-1])
            run = sum(start <= row for start in starts) - 1
            (band, half), first, count = runs[run], row - starts[run], min(len(part), starts[run + 1] - row)
            columns = torch.arange(first, first + count, device=device) * (1 + band.spec.gated) + half
            _write(band, expert, columns, part[:count])
            part, done = part[count:], done + count
    return GpuMatrix(spec, bands)


def packed_bytes(spec: MatrixSpec) -> int:
    """With its padding."""
    return sum(
        band.weights.nbytes + band.bias.nbytes for band in pack(spec, [], None, torch.device("meta"), Chip()).bands
    )


def _empty(spec: MatrixSpec, device: torch.device, chip: Chip) -> Packed:
    assert not isinstance(spec.dtype, MixedFormat)
    layout = Layout(_ROUNDED.get(spec.dtype, spec.dtype) if isinstance(spec.dtype, torch.dtype) else spec.dtype, chip)
    dtype = layout.format if isinstance(layout.format, torch.dtype) else torch.int32
    panels = -(-spec.outputs * (1 + spec.gated) // WIDEST_TILE) * WIDEST_TILE // PANEL
    shape = (spec.experts, panels, -(-spec.inputs // layout.depth), layout.step_items * PANEL)
    weights = torch.zeros(shape, dtype=dtype, device=device)
    return Packed(spec, layout, weights, torch.zeros((spec.experts, panels * PANEL), device=device))


def _write(band: Packed, expert: int, columns: torch.Tensor, rows: Rows) -> None:
    panels, places, start = columns // PANEL, columns % PANEL, 0
    for items in _sections(band, rows):
        end = start + items.shape[2] * PANEL
        band.weights[expert, :, :, start:end].unflatten(2, (PANEL, -1))[panels, :, places] = items
        start = end


def _sections(band: Packed, rows: Rows) -> Iterator[torch.Tensor]:
    """Each is (columns, steps, items)."""
    layout, format, shape = band.layout, band.layout.format, (len(rows), band.steps, -1)
    if isinstance(format, torch.dtype):
        yield _extended(dequantised(rows).to(band.weights), band.steps * layout.depth).reshape(shape)
        return
    arrays = _codes_and_planes(band, format, rows)
    codes = _extended(arrays["codes"], band.steps * CODE_DEPTH).reshape(*shape, LANES, layout.dealt).transpose(2, 3)
    for bits in (bits for bits in (8, 4, 2, 1) if format.bits & bits):
        shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)
        fields = (codes & 2**bits - 1).reshape(*shape, 8 // bits)
        yield (fields << shifts).sum(3, dtype=torch.uint8).view(torch.int32)
        codes = codes >> bits % 8
    planes = [
        _extended(arrays[name].contiguous().flatten().view(torch.uint8).view(len(rows), -1), band.steps * size).reshape(
            shape
        )
        for name, size in layout.plane_bytes.items()
    ]
    size = sum(layout.plane_bytes.values())
    yield from _extended(torch.cat(planes, dim=2), size + -size % 4).view(torch.int32).split(1, dim=2)


def _codes_and_planes(band: Packed, format: BlockFormat, rows: Rows) -> dict[str, torch.Tensor]:
    device, dtype = band.weights.device, band.spec.dtype
    if isinstance(dtype, torch.dtype):
        levels, scales = quantise_weights(dequantised(rows).to(device), dtype)
        codes = levels.flatten(1).nan_to_num() + 2 ** (BITS[dtype] - 1)
        return {"codes": codes.to(torch.uint8), "scales": scales.flatten(1).to(torch.bfloat16)}
    if not (isinstance(rows, Blocks) and rows.inputs == band.spec.inputs and rows.fits(format)):
        raise ValueError(f"these rows do not fit a matrix of {format}")
    arrays, groups = split_on(device, rows), rows.groups.to(device)
    inputs = (groups[:, None] * GROUP + torch.arange(GROUP, device=device)).flatten()
    return {"codes": arrays["codes"][:, inputs]} | {
        name: arrays[name][:, inputs[:: min(span, CODE_DEPTH)] // rows.stored.planes[name].span]
        for name, (_, span) in format.planes.items()
    }


def _extended(rows: torch.Tensor, width: int) -> torch.Tensor:
    return functional.pad(rows, (0, width - rows.shape[-1]))
