"""Tiles of different heights take different instructions. NVIDIA does not promise that those round alike."""

import logging
from dataclasses import replace
from functools import cache

import torch

from sooner.backends.gpu import tiles
from sooner.backends.gpu.packing import Packed
from sooner.backends.gpu.product import Counted, Grouped, Operands, Workspace, multiply, padded
from sooner.backends.gpu.tiles import MOST_PARTIALS, MOST_RUNS, Schedules, Use

logger = logging.getLogger("sooner")

_ROWS = 256


def checked_plan(band: Packed, use: Use, shared: Workspace) -> Schedules:
    """The fastest whose schedules give the same bits on these weights.

    Trying them also compiles them, so that no long prompt waits for that.
    """
    *doubtful, certain = (tiles.plan(band, use, sizes) for sizes in tiles.plainer(tiles.SIZES))
    for schedules in doubtful:
        if _agree(band, use, schedules, shared):
            return schedules
        _warn(str(band.spec.dtype))
    return certain


def _agree(band: Packed, use: Use, schedules: Schedules, shared: Workspace) -> bool:
    spec, device, distinct = band.spec, band.weights.device, list(dict.fromkeys(schedules.values()))
    most = MOST_PARTIALS // (2 * _ROWS * MOST_RUNS) * (MOST_RUNS // max(how.spread for how in distinct))
    # Whether 16 divides it decides which binary runs.
    outputs = spec.outputs if spec.outputs <= most else most - -spec.outputs % 16
    narrowed = replace(band, spec=replace(spec, outputs=outputs))
    x = torch.zeros((_ROWS, padded(spec.inputs)), dtype=use.inputs, device=device)
    x[:, : spec.inputs].normal_(generator=torch.Generator(device).manual_seed(0))
    counts = torch.zeros(spec.experts, dtype=torch.int32, device=device)
    counts[0] = _ROWS
    members = torch.arange(_ROWS, dtype=torch.int32, device=device)[:, None]
    rows = Grouped(counts, members, 1, _ROWS) if use.chosen else Counted(counts, 0, _ROWS)
    results = torch.ones((len(distinct), _ROWS, padded(outputs)), dtype=use.outputs, device=device)
    for how, out in zip(distinct, results, strict=True):
        multiply(narrowed, Operands(x, out, use.meets), rows, how, shared).run()
    return bool((results.view(torch.uint8) == results[0].view(torch.uint8)).all())


@cache
def _warn(format: str) -> None:
    logger.warning("this GPU's tiles round %s differently, so every batch takes one tile, which is slower", format)
