"""A reader that also loads what one matrix of a back end cannot hold."""

from dataclasses import replace
from itertools import accumulate

import torch

from sooner.backends.base import Backend, Matrix, MatrixSpec
from sooner.weights.compound import Apart, Reordered
from sooner.weights.quantised.config import unsupported
from sooner.weights.quantised.scattered import ScatteredFormat, regroup
from sooner.weights.reader import WeightReader
from sooner.weights.wanted import Part, WantedMatrix


class CompoundReader(WeightReader):
    def with_format(self, weights: str) -> "CompoundReader":
        return CompoundReader(self.checkpoint, weights, self._renames)

    def spec(self, wanted: WantedMatrix) -> MatrixSpec:
        spec = super().spec(wanted)
        if self._is_scattered(wanted) and (wanted.experts or wanted.role in ("head", "table")):
            name = wanted.parts[0].name.format(0)
            raise unsupported(self.checkpoint.folder, f"has {name} quantised in activation order (desc_act)")
        if not isinstance(spec.dtype, ScatteredFormat):
            return spec
        format, columns, _ = regroup(spec.dtype, wanted.kept_inputs)
        return replace(spec, dtype=format, inputs=len(columns))

    def load(self, wanted: WantedMatrix, backend: Backend) -> Matrix:
        format = super().spec(wanted).dtype
        if isinstance(format, torch.dtype) or not self._is_scattered(wanted):
            return super().load(wanted, backend)
        if not isinstance(format, ScatteredFormat):  # The parts have orders of their own.
            return Apart([self.load(part, backend) for part in self.apart(wanted)], wanted.gate)
        columns = regroup(format, wanted.kept_inputs).columns
        return Reordered(super().load(wanted, backend), columns, len(wanted.kept_inputs), backend.device)

    def bias(self, wanted: WantedMatrix) -> torch.Tensor | None:
        return self._bias(wanted)

    def apart(self, wanted: WantedMatrix) -> list[WantedMatrix]:
        """Each part as a matrix of its own. It must have no experts."""
        parts = fused_parts(wanted) if f"{wanted.fused}.weight" in self else wanted.parts
        return [replace(wanted, parts=(part,), fused=None, gate=None) for part in parts]

    def _is_scattered(self, wanted: WantedMatrix) -> bool:
        bands = self._bands(wanted)
        return self._format != torch.float32 and any(isinstance(format, ScatteredFormat) for _, format in bands)


def fused_parts(wanted: WantedMatrix) -> list[Part]:
    """Where the parts lie in the tensor that holds them all, or all those of one expert."""
    *starts, total = accumulate((part.outputs for part in wanted.parts), initial=0)
    rows, count = range(total), len(starts)
    owned = [rows[number::count] if wanted.is_interleaved else rows[start:] for number, start in enumerate(starts)]
    pairs = zip(owned, wanted.parts, strict=True)
    return [Part(str(wanted.fused), total, own[part.kept.start : part.kept.stop]) for own, part in pairs]
