"""The sizes of the matrix product, reasoned for an H100, and how a launch chooses among them.

To try others, assign to `SIZES`, as in `tiles.SIZES = replace(tiles.SIZES, programs=264)`, and compile the pass again.
Matrices need not be loaded again. `programs` and `least_run` change the order of sums, and the rest change no bit.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from sooner.backends.base import Gate
from sooner.backends.gpu.layouts import PANEL
from sooner.backends.gpu.packing import Packed

HEIGHTS = (16, 32, 64, 128, 256, 384, 512, 1024, 2048, 4096)
"""A batch takes the schedule of the first of these that holds it, or of the last."""
MOST_PARTIALS, MOST_RUNS = 1 << 22, 32
"""The floats that the programs of a launch may leave for each other, and the runs of a sum."""
_SPARE_BYTES = 1024


class Tile(NamedTuple):
    rows: int
    """A power of two from 16."""
    columns: int
    """64 or 128. Hopper multiplies 64 with 4 warps."""
    warps: int
    stages: int
    """The depth of its pipeline, where shared memory allows."""

    @property
    def folds(self) -> bool:
        """Whether its threads have the registers for a second set of sums: those of earlier runs, or a residual."""
        return self.rows * self.columns <= 2048 * self.warps


@dataclass(frozen=True)
class Sizes:
    tiles: tuple[Tile, ...] = (
        Tile(16, 64, 4, 5),
        Tile(32, 64, 4, 5),
        Tile(64, 128, 8, 4),
        Tile(128, 128, 8, 4),
        Tile(256, 128, 8, 4),
    )
    """From the lowest."""
    programs: int = 396
    """Sums are cut into so many runs that one row makes about this many programs."""
    least_run: int = 512
    """Of inputs."""
    busy_warps: int = 1024
    """So many keep the device busy. With fewer, a launch takes lower tiles, and then gives each run a program."""
    least_rows: int = 64
    """Tiles are not lowered beyond this."""


SIZES = Sizes()


class Use(NamedTuple):
    """What a launch does with a matrix."""

    inputs: torch.dtype
    outputs: torch.dtype = torch.float32
    meets: Gate | bool = False
    """As in `Operands`."""
    chosen: int = 0
    """Of its experts, by each row."""


class Schedule(NamedTuple):
    tile: Tile
    run_steps: int
    spread: int
    """The programs of a sum: 1, or one for each run."""


Schedules = dict[int, Schedule]
"""For each of HEIGHTS."""


def schedule_for(schedules: Schedules, rows: int) -> Schedule:
    return schedules[next((height for height in HEIGHTS if height >= rows), HEIGHTS[-1])]


def plan(band: Packed, use: Use, sizes: Sizes) -> Schedules:
    chosen = use.chosen  # Experts make programs enough with whole sums.
    wanted = 1 if chosen else round(sizes.programs / -(-band.columns // PANEL))
    run_steps = -(-band.steps // max(min(wanted, band.spec.inputs // sizes.least_run, MOST_RUNS), 1))
    runs, schedules = -(-band.steps // run_steps), {}
    # A gate halves the sums before they are stored, which leaves the registers for a tile that cannot fold.
    tiles = _usable(band, use.inputs, sizes.tiles, must_fold=runs > 1 or chosen > 0 or not band.spec.gated)
    for height in HEIGHTS:
        # An expert has about so many rows at most, and the others' tiles make up the rest.
        own = min(height, 2 * height * chosen // band.spec.experts) if chosen else height
        for tile in reversed(tiles):
            programs = -(-height * max(chosen, 1) // tile.rows) * -(-band.columns // tile.columns)
            is_busy = programs * tile.warps >= sizes.busy_warps
            is_filled = tile.rows <= own and height % tile.rows == 0
            if is_filled and (is_busy or tile.rows <= sizes.least_rows):
                break
        has_room = height < HEIGHTS[-1] and programs * runs * tile.rows * tile.columns <= MOST_PARTIALS
        schedules[height] = Schedule(tile, run_steps, runs if has_room and not is_busy else 1)
    return schedules


def plainer(sizes: Sizes) -> list[Sizes]:
    """`sizes`, then one tile for every batch, and then one binary too, which cannot disagree with itself."""
    one_tile = replace(sizes, tiles=(sizes.tiles[len(sizes.tiles) // 2],))
    return [sizes, one_tile, replace(one_tile, busy_warps=0)]


def _usable(band: Packed, dtype: torch.dtype, tiles: tuple[Tile, ...], *, must_fold: bool) -> list[Tile]:
    """With as many stages as fit."""
    layout, chip, usable = band.layout, band.layout.chip, []
    if dtype == torch.float32:  # It has no tensor cores, and its threads hold their operands.
        most = 16 if layout.is_quantised or chip.major == 12 else 32
        return [Tile(min(tile.rows, most), PANEL, 4, 2) for tile in tiles]
    for tile in tiles:
        if (
            chip.multiplies_by_warp and layout.is_quantised
        ):  # Warps that share columns each widen them, and would spill.
            tile = tile._replace(rows=min(tile.rows, 64))
        step_bytes = tile.columns * layout.loaded_bytes + tile.rows * layout.depth * dtype.itemsize
        buffers = (chip.shared_bytes - _SPARE_BYTES) // step_bytes
        if tile.folds or not (must_fold or chip.multiplies_by_warp or buffers < 3):
            usable.append(tile._replace(stages=min(tile.stages, buffers + chip.multiplies_by_warp)))
    return usable
