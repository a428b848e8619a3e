"""The back ends' operations in differentiable PyTorch, so that training runs the very passes that inference does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn import functional

from sooner.backends.base import KvSpec, Norm, Reach
from sooner.backends.reference import normalise, rotate, rotations_at


class Weights(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor | None = None
    gated: bool = False


class Cached(NamedTuple):
    keys: torch.Tensor
    values: torch.Tensor
    positions: torch.Tensor


@dataclass
class TrainingOps:
    """One pass. Its keys and values are appended to `cached`, which the passes of a batch share."""

    spec: KvSpec
    cached: dict[int, list[Cached]]
    tokens: torch.Tensor
    positions: torch.Tensor
    inputs: list[torch.Tensor]
    visible: torch.Tensor | None = None
    """(rows, all keys so far and these): whose text or block each row belongs to. Causality and windows are added."""
    outputs: torch.Tensor | None = None

    def input(self, width: int) -> torch.Tensor:
        return self.inputs.pop(0)

    def embed(self, table: Weights) -> torch.Tensor:
        return table.weight[self.tokens].float()

    def join(self, parts: Sequence[tuple[torch.Tensor, Norm | None]]) -> torch.Tensor:
        return torch.cat([normalise(x.float(), norm) if norm else x for x, norm in parts], dim=1)

    def rotations(self, inverse_frequencies: Sequence[float], scale: float) -> torch.Tensor:
        return rotations_at(self.positions, inverse_frequencies, scale)

    def linear(self, x: torch.Tensor, matrix: Weights, norm: Norm | None = None) -> torch.Tensor:
        y = functional.linear(normalise(x.float(), norm) if norm else x, matrix.weight, matrix.bias)
        if matrix.gated:
            gate, up = y.chunk(2, dim=1)
            return functional.silu(gate) * up
        return y.float()

    def add_linear(self, residual: torch.Tensor, x: torch.Tensor, matrix: Weights) -> torch.Tensor:
        return residual + self.linear(x, matrix)

    def cache(self, kv: torch.Tensor, rotations: torch.Tensor, layer: int, key_norm: Norm | None) -> None:
        keys, values = kv.reshape(len(kv), -1, self.spec.head_dim).chunk(2, dim=1)
        keys = rotate(normalise(keys, key_norm) if key_norm else keys, rotations)
        self.cached.setdefault(layer, []).append(Cached(keys, values, self.positions))

    def attention(
        self, qkv: torch.Tensor, rotations: torch.Tensor, layer: int, reach: Reach, qk_norms: tuple[Norm, Norm] | None
    ) -> torch.Tensor:
        assert self.visible is not None
        width = self.spec.heads * self.spec.head_dim
        self.cache(qkv[:, width:], rotations, layer, qk_norms[1] if qk_norms else None)
        queries = qkv[:, :width].reshape(len(qkv), self.spec.heads, -1)
        queries = rotate(normalise(queries, qk_norms[0]) if qk_norms else queries, rotations)
        keys, values, positions = map(torch.cat, zip(*self.cached[layer], strict=True))

        distances = self.positions[:, None] - positions
        visible = self.visible if reach.looks_ahead else self.visible & (distances >= 0)
        if reach.window:
            visible = visible & (distances.abs() < reach.window)
        group = self.spec.heads // self.spec.kv_heads  # No fused kernel takes both a mask and grouped queries.
        keys, values = (heads.repeat_interleave(group, dim=1).transpose(0, 1)[None] for heads in (keys, values))
        attended = functional.scaled_dot_product_attention(queries.transpose(0, 1)[None], keys, values, visible)
        return attended[0].transpose(0, 1).flatten(1)

    def select_outputs(self, x: torch.Tensor) -> torch.Tensor:
        return x if self.outputs is None else x[self.outputs]

    def exchange(self, x: torch.Tensor, function: Callable[[torch.Tensor], None]) -> torch.Tensor:
        function(x)
        return x
