"""A mixture of experts."""

from functools import cached_property, partial

import torch

from sooner.backends.base import Norm, Routing
from sooner.backends.gpu import experts
from sooner.backends.gpu.launch import Call
from sooner.backends.gpu.packing import GpuMatrix
from sooner.backends.gpu.product import Grouped, padded
from sooner.backends.gpu.product_ops import Parted, ProductOps, counted_rows
from sooner.backends.gpu.recording import Activations


class ExpertOps(ProductOps):
    def experts(
        self,
        x: Activations,
        norm: Norm | None,
        scores: Activations,
        routing: Routing,
        gate_up: GpuMatrix,
        down: GpuMatrix,
        residual: Activations | None,
    ) -> Activations:
        extent, chosen, width, adds = x.buffer.extent, routing.chosen, down.spec.outputs, residual is not None
        if routing.scales is not None:
            routing = routing._replace(scales=routing.scales.to(self.store.device, torch.float32).contiguous())
        members = self._scratch("members", extent, down.spec.experts, torch.int32)
        weights = self._scratch("weights", extent, chosen, torch.float32)
        counts, scored, inner_type = self._counts(down.spec.experts), scores.buffer, self._input_type(down.bands[0])
        # Their padding must stay zero, so only layers of one shape share them.
        inner, results = (
            Parted(self._scratch((name, own), extent, chosen * padded(own), dtype), chosen)
            for name, own, dtype in (("inner", down.spec.inputs, inner_type), ("results", width, torch.float32))
        )

        def choices() -> experts.Choices:
            return experts.Choices(counts, members.tensor, weights.tensor)

        def grouped(sharers: int, rows: int) -> Grouped:
            return Grouped(counts, members.tensor, sharers, rows * chosen)

        self._steps.append(
            lambda table, rows: experts.route(counted_rows(scored, table, rows), scored.tensor, routing, choices())
        )
        self._multiply(self._sources(x, norm, gate_up), gate_up, inner, partial(grouped, chosen))
        self._multiply({inner_type: inner}, down, results, partial(grouped, 1))
        result = residual or self._value(extent, width)[0]
        out = result.buffer
        self._steps.append(
            lambda table, rows: experts.combine(
                counted_rows(out, table, rows), choices(), results.tensor, out.tensor, width, adds
            )
        )
        return result

    @cached_property
    def _expert_counts(self) -> dict[int, torch.Tensor]:
        return {}

    def _counts(self, count: int) -> torch.Tensor:
        """Each layer clears them for the next. A pass does so too, in case the last one was interrupted."""
        if count not in self._expert_counts:
            self._expert_counts[count] = counts = torch.zeros(count, dtype=torch.int32, device=self.store.device)
            self._steps.append(lambda *_: Call(_clear, counts))
        return self._expert_counts[count]


def _clear(counts: torch.Tensor) -> None:
    counts.zero_()
