"""A matrix that is stored as codes, with a scale and perhaps a zero point for each tile."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property

import torch

from sooner.backends.block_formats import BlockFormat
from sooner.backends.blocks import Blocks, grouped_format
from sooner.weights.checkpoint import FLOAT_TYPES
from sooner.weights.quantised.config import Quantisation, Scheme
from sooner.weights.quantised.scattered import ScatteredBlocks, ScatteredFormat
from sooner.weights.safetensors_checkpoint import SafetensorsCheckpoint

_SCALE_TYPES = FLOAT_TYPES | {"F8_E8M0": torch.float32, "U8": torch.float32}


class MisfitError(Exception):
    """The tensors contradict each other or the configuration."""


class StoredMatrix(ABC):
    """With experts, its shape has a leading dimension for them, and its rows run through all of them."""

    label: str
    shape: tuple[int, ...]
    scheme: Scheme
    scales: str
    zeros: str | None = None
    order: str | None = None
    """The tensor with each column's group."""

    def __init__(self, files: SafetensorsCheckpoint, codes: str, quantisation: Quantisation) -> None:
        self._files, self._codes, self._quantisation = files, codes, quantisation
        self._inspect()

    @cached_property
    def format(self) -> BlockFormat:
        (bits, _, group, is_float, _), inputs = self.scheme, self.shape[-1]
        dtype = _SCALE_TYPES[self._typed(self.scales, *_SCALE_TYPES)]
        format = grouped_format(self.label, bits, dtype, group, has_zeros=self._has_zeros, is_float=is_float)
        if self.order is None or group is None:
            return format
        self._typed(self.order, "I32", "I64")
        groups = self._whole(self.order, inputs).long()
        if (groups == -1).all() or torch.equal(groups, torch.arange(inputs) // group):
            return format
        if groups.min() < 0 or groups.max() > (inputs - 1) // group:
            raise MisfitError(f"{self.order} names a group that it lacks")
        return ScatteredFormat.of(format, groups)

    def runs(self, rows: range) -> Iterator[Blocks]:
        format, (outputs, inputs), first = self.format, self.shape[-2:], rows.start
        height, planes = self.scheme.rows or outputs, {"scales": self._read_scales()}
        if self._has_zeros:
            planes["zeros"] = self._read_zeros()
        elif self.zeros and self._read_zeros().any():
            raise MisfitError(f"{self.zeros} is not that of symmetric weights")
        for codes in self._read_codes(rows):
            numbers, first = torch.arange(first, first + len(codes)), first + len(codes)
            places = numbers // outputs * -(-outputs // height) + numbers % outputs // height
            own = {name: plane[places] for name, plane in planes.items()}
            if isinstance(format, ScatteredFormat):
                yield ScatteredBlocks(format, {"codes": codes, **own}, torch.empty(0), inputs)
            else:
                yield Blocks.from_groups(format, codes, self.scheme.inputs or inputs, **own)

    @abstractmethod
    def _inspect(self) -> None:
        """Finds its tensors, its shape and its scheme."""

    @abstractmethod
    def _read_codes(self, rows: range) -> Iterator[torch.Tensor]:
        """One in each byte, from 0 up."""

    def _read_scales(self) -> torch.Tensor:
        """A row for each row of tiles."""
        scales = self._whole(self.scales).view(-1, -(-self.shape[-1] // (self.scheme.inputs or self.shape[-1])))
        return scales if scales.itemsize > 1 else (scales.view(torch.uint8).float() - 127).exp2()

    def _read_zeros(self) -> torch.Tensor:
        """Laid out as the scales, and counted from the middle of the codes' range."""
        raise NotImplementedError

    @property
    def _has_zeros(self) -> bool:
        return self.zeros is not None and not self.scheme.is_symmetric

    def _choose(self, grid: tuple[int, ...], bits: tuple[int, ...], *, is_float: bool = False) -> None:
        """The scheme whose tiles cut the matrix into this grid."""
        outputs, inputs = self.shape[-2:]
        fitting: dict[tuple[int, int], Scheme] = {}
        for one in self._quantisation.schemes:
            tile = min(one.rows or outputs, outputs), min(one.inputs or inputs, inputs)
            is_alike = one.bits in bits and one.is_float == is_float and (one.is_symmetric or self.zeros)
            if is_alike and grid == (-(-outputs // tile[0]), -(-inputs // tile[1])):
                fitting[tile] = one if fitting.get(tile, one).is_symmetric else fitting.get(tile, one)
        if len(fitting) != 1:
            raise MisfitError(f"its tensors fit {'several' if fitting else 'none'} of the configured schemes")
        [self.scheme] = fitting.values()

    def _grid(self) -> tuple[int, ...]:
        """Of each expert's scales. Dimensions of size 1 may be left out at the end."""
        experts, shape = self.shape[:-2], self._files.shape(self.scales)
        if shape[: len(experts)] != experts or len(shape) > len(self.shape):
            raise MisfitError(f"{self.scales} has shape {shape}")
        return (*shape[len(experts) :], 1, 1)[:2]

    def _beside(self, suffix: str) -> str:
        return f"{self._codes.rpartition('.')[0]}.{suffix}"

    def _optional(self, suffix: str) -> str | None:
        return name if (name := self._beside(suffix)) in self._files else None

    def _typed(self, name: str, *types: str) -> str:
        if (stored := self._files.stored_type(name)) not in types:
            raise MisfitError(f"{name} is stored as {stored}")
        return stored

    def _sized(self, name: str, *dimensions: int) -> tuple[int, ...]:
        if len(shape := self._files.shape(name)) not in dimensions or 0 in shape:
            raise MisfitError(f"{name} has shape {shape}")
        return shape

    def _whole(self, name: str, *shape: int) -> torch.Tensor:
        if shape and self._files.shape(name) != shape:
            raise MisfitError(f"{name} has shape {self._files.shape(name)}, not {shape}")
        return self._files.read_shared(name)
