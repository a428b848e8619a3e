"""Plain PyTorch in float32, on any device: the oracle for tests. Its rounding may depend on the batch."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from sooner.backends.base import Backend, ForwardPass, KvSpec, KvStore, MatrixSpec, Norm, Ops, Reach, Segment
from sooner.backends.quantise import BITS, round_inputs, round_weights
from sooner.cache.pages import PAGE_TOKENS, physical_slots


class _Matrix(NamedTuple):
    spec: MatrixSpec
    weight: torch.Tensor
    bias: torch.Tensor | None


class ReferenceBackend(Backend):
    description = "reference"
    batch_invariant = False

    def __init__(self, device: str | torch.device = "cpu") -> None:
        self.device = torch.device(device)

    def load_matrix(self, spec: MatrixSpec, parts: Iterable[torch.Tensor], bias: torch.Tensor | None) -> _Matrix:
        weight = torch.cat([part.to(self.device, copy=True) for part in parts])
        weight = round_weights(weight, spec.dtype) if spec.dtype in BITS else weight.to(spec.dtype)
        return _Matrix(spec, weight, None if bias is None else bias.to(self.device, torch.float32))

    def kv_store(self, spec: KvSpec) -> KvStore:
        return _ReferenceKvStore(spec, self.device)

    def compile(self, forward: Callable[[Ops[Any]], Sequence[Any]], store: KvStore) -> ForwardPass:
        assert isinstance(store, _ReferenceKvStore)
        return lambda segments, *inputs: forward(_EagerOps(segments, inputs, store))


def normalise(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    return functional.rms_norm(x, x.shape[-1:], norm.weight.to(x), norm.epsilon)


class _ReferenceKvStore(KvStore):
    def __init__(self, spec: KvSpec, device: torch.device) -> None:
        self.spec = spec
        self.device = device
        self.page_bytes = PAGE_TOKENS * spec.layers * 2 * spec.kv_heads * spec.head_dim * spec.dtype.itemsize
        self.allocate(0)

    def allocate(self, pages: int) -> None:
        shape = (pages * PAGE_TOKENS, self.spec.layers, 2, self.spec.kv_heads, self.spec.head_dim)
        self.slots = torch.empty(shape, dtype=self.spec.dtype, device=self.device)

    def move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self.slots[list(targets)] = self.slots[list(sources)]


class _View(NamedTuple):
    """What one segment's tokens attend to."""

    slots: list[int]
    positions: torch.Tensor
    """Of each slot."""
    visible: torch.Tensor
    """(tokens, slots)"""


def _view_of(segment: Segment) -> _View:
    start, nodes = segment.start, len(segment.parents)
    visible = torch.ones(nodes, start + nodes, dtype=torch.bool)
    visible[:, start:] = torch.eye(nodes, dtype=torch.bool)
    for node, parent in enumerate(segment.parents):
        if parent >= 0:
            visible[node] |= visible[parent]
    positions = torch.cat([torch.arange(start), visible.sum(dim=1) - 1])
    return _View(physical_slots(segment.pages, range(start + nodes)), positions, visible[-len(segment.tokens) :])


class _EagerOps:
    def __init__(self, segments: Sequence[Segment], inputs: Sequence[torch.Tensor], store: _ReferenceKvStore) -> None:
        self._inputs = iter(inputs)
        self._segments = segments
        self._store = store
        self._views = [_view_of(segment) for segment in segments]
        self._row_counts = [len(segment.tokens) for segment in segments]

    def input(self, width: int) -> torch.Tensor:
        return next(self._inputs).to(self._store.device, torch.float32)

    def join(self, parts: Sequence[tuple[torch.Tensor, Norm | None]]) -> torch.Tensor:
        return torch.cat([normalise(x, norm) if norm else x for x, norm in parts], dim=1)

    def embed(self, table: _Matrix) -> torch.Tensor:
        return table.weight[[token for segment in self._segments for token in segment.tokens]].float()

    def rotations(self, inverse_frequencies: Sequence[float], scale: float) -> torch.Tensor:
        positions = torch.cat([view.positions[-len(view.visible) :] for view in self._views])
        return rotations_at(positions, inverse_frequencies, scale).to(self._store.device)

    def linear(self, x: torch.Tensor, matrix: _Matrix, norm: Norm | None = None) -> torch.Tensor:
        if norm:
            x = normalise(x, norm)
        if matrix.spec.dtype in BITS:
            x = round_inputs(x, matrix.spec.dtype)
        y = functional.linear(x, matrix.weight.float(), matrix.bias)
        if matrix.spec.gated:
            gate, up = y.chunk(2, dim=1)
            return functional.silu(gate) * up
        return y

    def add_linear(self, residual: torch.Tensor, x: torch.Tensor, matrix: _Matrix) -> torch.Tensor:
        return residual + self.linear(x, matrix)

    def cache(self, kv: torch.Tensor, rotations: torch.Tensor, layer: int, key_norm: Norm | None) -> None:
        spec = self._store.spec
        keys, values = kv.unflatten(1, (-1, spec.head_dim)).chunk(2, dim=1)
        keys = rotate(normalise(keys, key_norm) if key_norm else keys, rotations)
        new_slots = [slot for view in self._views for slot in view.slots[-len(view.visible) :]]
        self._store.slots[new_slots, layer] = torch.stack([keys, values], dim=1).to(spec.dtype)

    def attention(
        self, qkv: torch.Tensor, rotations: torch.Tensor, layer: int, reach: Reach, qk_norms: tuple[Norm, Norm] | None
    ) -> torch.Tensor:
        spec, first = self._store.spec, reach.first_position
        self.cache(qkv[:, spec.heads * spec.head_dim :], rotations, layer, qk_norms[1] if qk_norms else None)
        queries = qkv.unflatten(1, (-1, spec.head_dim))[:, : spec.heads]
        queries = rotate(normalise(queries, qk_norms[0]) if qk_norms else queries, rotations)

        results = []
        for view, query in zip(self._views, queries.split(self._row_counts), strict=True):
            visible = view.visible | reach.looks_ahead
            if reach.window:
                visible &= (view.positions[-len(visible) :, None] - view.positions).abs() < reach.window
            visible = visible[:, first:]
            key, value = self._store.slots[view.slots[first:], layer].float().permute(1, 2, 0, 3)
            result = functional.scaled_dot_product_attention(
                query.transpose(0, 1), key, value, visible.to(query.device), enable_gqa=True
            )
            results.append(result.transpose(0, 1).flatten(1))
        return torch.cat(results)

    def select_outputs(self, x: torch.Tensor) -> torch.Tensor:
        parts = zip(x.split(self._row_counts), self._segments, strict=True)
        return torch.cat([rows[len(rows) - segment.outputs :] for rows, segment in parts])

    def exchange(self, x: torch.Tensor, function: Callable[[torch.Tensor], None]) -> torch.Tensor:
        function(x)
        return x


def rotations_at(positions: torch.Tensor, inverse_frequencies: Sequence[float], scale: float) -> torch.Tensor:
    angles = positions.float()[:, None] * torch.tensor(inverse_frequencies, device=positions.device)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * scale


def rotate(heads: torch.Tensor, rotations: torch.Tensor) -> torch.Tensor:
    first, second = heads.chunk(2, dim=2)
    cosines, sines = rotations[:, None].chunk(2, dim=2)
    return torch.cat([first * cosines - second * sines, second * cosines + first * sines], dim=2)
