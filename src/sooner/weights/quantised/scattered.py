"""Matrices that were quantised in activation order, so that the columns of each group lie scattered."""

from dataclasses import dataclass, fields
from functools import lru_cache
from typing import NamedTuple

import torch

from sooner.backends.block_formats import BlockFormat
from sooner.backends.blocks import Blocks
from sooner.backends.quantise import GROUP


class Regrouping(NamedTuple):
    """Some columns, sorted by group. Each group is padded to whole spans."""

    format: BlockFormat
    columns: torch.Tensor
    """Counted from the first of them, and -1 for padding, whose inputs must be zero."""
    groups: torch.Tensor
    """For each span."""


@dataclass(frozen=True)
class ScatteredFormat(BlockFormat):
    membership: bytes = b""
    """Each column's group, in int64."""

    @classmethod
    def of(cls, format: BlockFormat, groups: torch.Tensor) -> "ScatteredFormat":
        return cls(**vars(format), membership=groups.long().numpy().tobytes())


@lru_cache(maxsize=8)
def regroup(format: ScatteredFormat, kept: range) -> Regrouping:
    membership = torch.frombuffer(bytearray(format.membership), dtype=torch.int64)
    own = membership[kept.start : kept.stop]
    span = format.scales.span if len(own) == len(membership) else GROUP  # A rank has a part of every group.
    counts = own.bincount()
    spans = -(-counts // span)
    padding = spans * span - counts
    groups, order = own.sort(stable=True)
    columns = torch.full((int(spans.sum()) * span,), -1)
    columns[torch.arange(len(own)) + (padding.cumsum(0) - padding)[groups]] = order
    plain = BlockFormat(**{field.name: getattr(format, field.name) for field in fields(BlockFormat)})
    return Regrouping(plain.in_runs(span), columns, torch.repeat_interleave(spans))


class ScatteredBlocks(Blocks):
    """Its planes have a column for each group."""

    stored: ScatteredFormat

    def columns(self, kept: range) -> Blocks:
        """In the order that `regroup` gives."""
        format, columns, groups = regroup(self.stored, kept)
        codes = self.arrays["codes"].numpy()[:, kept.start : kept.stop].take(columns.numpy(), axis=1)
        planes = {name: self.arrays[name][:, groups] for name in format.planes}
        return Blocks.from_planes(format, torch.from_numpy(codes), **planes)

    def dequantise(self) -> torch.Tensor:
        whole = range(self.inputs)
        places = regroup(self.stored, whole).columns.argsort()[-self.inputs :]
        return self.columns(whole).dequantise()[:, places]
