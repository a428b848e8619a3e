"""How a matrix of one format lies in the device's memory.

Columns are kept in panels, and a panel's inputs in steps, so that what a program reads at once is one run of memory.
A step of floats is (columns, depth). A quantised one is int32: (columns, words) for each fragment of the codes, and
then (words, columns) for the planes, which lie side by side with the widest first.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import torch

from sooner.backends.block_formats import EXPONENT, PLANES, BlockFormat
from sooner.backends.gguf_types import GGUF_FORMATS
from sooner.backends.gpu.chips import Chip

PANEL = 64
FLOAT_DEPTH, CODE_DEPTH = 64, 128
"""The inputs of a step."""
LANES = 4
"""The tensor cores deal a column's inputs to so many threads."""
ENTRY_TYPES = (torch.int8, EXPONENT, torch.float16, torch.bfloat16, torch.float32)


class Levels(IntEnum):
    """What codes stand for."""

    EVEN = 0
    """Consecutive whole numbers."""
    E2M1 = 1
    E4M3 = 2
    TABLE = 3


@dataclass(frozen=True)
class Layout:
    format: torch.dtype | BlockFormat
    chip: Chip

    @property
    def is_quantised(self) -> bool:
        return isinstance(self.format, BlockFormat)

    @property
    def dealt(self) -> int:
        """The inputs that a thread is dealt at a time. With the right number, a word's codes all go to one thread."""
        return 4 if self.chip.multiplies_by_warp else 2

    @property
    def depth(self) -> int:
        return CODE_DEPTH if self.is_quantised else FLOAT_DEPTH

    @cached_property
    def plane_bytes(self) -> dict[str, int]:
        """What a column has of each in a step, in their order."""
        planes = self.format.planes if isinstance(self.format, BlockFormat) else {}
        sizes = {name: dtype.itemsize * max(CODE_DEPTH // span, 1) for name, (dtype, span) in planes.items()}
        return dict(sorted(sizes.items(), key=lambda pair: -pair[1]))

    @property
    def step_items(self) -> int:
        """A column's floats or words."""
        if isinstance(self.format, torch.dtype):
            return FLOAT_DEPTH
        return LANES * self.format.bits + -(-sum(self.plane_bytes.values()) // 4)

    @property
    def loaded_bytes(self) -> int:
        """What `weight_tile` loads for a column."""
        if isinstance(self.format, torch.dtype):
            return FLOAT_DEPTH * self.format.itemsize
        return 4 * LANES * self.format.bits + sum(max(size, 8) for size in self.plane_bytes.values())

    @cached_property
    def constants(self) -> tuple[int, int, int, int, int]:
        """The last arguments of `weight_tile`: plain integers, which every release of Triton takes.

        They are the codes' bits; `dealt`; the `Levels`; the lowest level, or a table's plus 128 in bytes; and 16 bits
        for each of PLANES, which hold its first byte, its bytes and its type.
        """
        if isinstance(self.format, torch.dtype):
            return 0, 0, 0, 0, 0
        format, planes, first_byte = self.format, 0, 0
        for name, size in self.plane_bytes.items():
            plane = first_byte << 9 | size << 3 | ENTRY_TYPES.index(format.planes[name].dtype)
            planes |= plane << 16 * PLANES.index(name)
            first_byte += size
        lowest = 0 if format.minimums else -(2 ** (format.bits - 1))
        table = format.table or tuple(range(lowest, lowest + 2**format.bits))
        if format.codes == "fp8":
            kind, levels = Levels.E4M3, 0
        elif table == GGUF_FORMATS["MXFP4"].table:
            kind, levels = Levels.E2M1, 0
        elif table == tuple(range(table[0], table[-1] + 1)):
            kind, levels = Levels.EVEN, table[0]
        else:
            kind, levels = Levels.TABLE, int.from_bytes(bytes(level + 128 for level in table), "little")
        return format.bits, self.dealt, kind.value, levels, planes
