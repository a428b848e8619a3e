"""Recurrent layers in plain PyTorch, with a whole state for each node."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from sooner.backends.base import ConvolutionShape, DeltaRule, DeltaShape, Segment, StateShape, StateStore
from sooner.cache.paging import StateUse


class ReferenceStates(StateStore):
    """A guess's row of the trail holds the state after it. No tensor is ever written in place."""

    def __init__(self, shapes: Sequence[StateShape], device: torch.device) -> None:
        self.shapes = shapes
        self._empty = [torch.zeros(_dimensions(shape), device=device) for shape in shapes]
        self.slot_bytes = self.trail_row_bytes = sum(state.nbytes for state in self._empty)
        self._trail: list[list[torch.Tensor]] = []

    def allocate(self, slots: int) -> None:
        self._slots = [self._empty[:] for _ in range(slots)]

    def reserve_trail(self, rows: int) -> None:
        self._trail += [self._empty[:] for _ in range(len(self._trail), rows)]

    def restore(self, slot: int, source: int | None) -> None:
        self._slots[slot] = (self._empty if source is None else self._slots[source])[:]

    def fold(self, uses: Sequence[StateUse]) -> None:
        for use in uses:
            for count, slot in [*use.snapshots, (len(use.trail), use.slot)]:
                self._slots[slot] = self._trail[use.trail[count - 1]][:]

    def windows(self, layer: int, segments: Sequence[Segment], x: torch.Tensor) -> torch.Tensor:
        """For each token, the inputs that its convolution reads: (tokens, taps, channels)."""
        windows = []
        for (segment, node), inputs in zip(_nodes(segments), x, strict=True):
            windows.append(torch.cat([self._before(layer, segment, node), inputs[None]]))
            self._store(layer, segment, node, windows[-1][1:])
        return torch.stack(windows)

    def delta_rule(
        self, segments: Sequence[Segment], x: torch.Tensor, rates: torch.Tensor, spec: DeltaRule
    ) -> torch.Tensor:
        """Takes queries, keys and values, and gives (tokens, heads, value size)."""
        shape = self.shapes[spec.state]
        assert isinstance(shape, DeltaShape)
        keys_width, results = shape.key_heads * shape.key_dim, []
        pairs = x[:, : 2 * keys_width].unflatten(1, (-1, shape.key_dim))
        pairs = pairs * (pairs.square().sum(2, keepdim=True) + 1e-6).rsqrt()
        queries, keys = pairs.repeat_interleave(shape.value_heads // shape.key_heads, dim=1).chunk(2, dim=1)
        values = x[:, 2 * keys_width :].unflatten(1, (-1, shape.value_dim))
        strengths, steps = rates.chunk(2, dim=1)
        decays = (-spec.decay_rates.to(steps) * functional.softplus(steps + spec.step_biases.to(steps))).exp()
        for row, (segment, node) in enumerate(_nodes(segments)):
            state, key = self._before(spec.state, segment, node) * decays[row, :, None, None], keys[row, :, :, None]
            change = (values[row] - (key * state).sum(1)) * strengths[row, :, None].sigmoid()
            self._store(spec.state, segment, node, state := state + key * change[:, None])
            results.append((queries[row, :, :, None] * state).sum(1) / shape.key_dim**0.5)
        return torch.stack(results)

    def _before(self, layer: int, segment: Segment, node: int) -> torch.Tensor:
        use = segment.state
        assert use
        guess = segment.parents[node] - use.committed
        return (self._slots[use.slot] if guess < 0 else self._trail[use.trail[guess]])[layer]

    def _store(self, layer: int, segment: Segment, node: int, state: torch.Tensor) -> None:
        use = segment.state
        assert use
        if node >= use.committed:
            self._trail[use.trail[node - use.committed]][layer] = state
            return
        for slot in [use.slot, *(slot for count, slot in use.snapshots if count == node + 1)]:
            self._slots[slot][layer] = state


def _dimensions(shape: StateShape) -> tuple[int, ...]:
    return (shape.taps - 1, shape.channels) if isinstance(shape, ConvolutionShape) else shape[1:]


def _nodes(segments: Sequence[Segment]) -> list[tuple[Segment, int]]:
    return [(one, node) for one in segments for node in range(len(one.parents) - len(one.tokens), len(one.parents))]
