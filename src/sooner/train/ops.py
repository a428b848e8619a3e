"""Attention over a batch of texts, so that training runs the very passes that inference does."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from sooner.backends.base import AttentionSpec, KvSpec
from sooner.backends.eager import EagerOps, attend


class Cached(NamedTuple):
    keys: torch.Tensor
    values: torch.Tensor
    positions: torch.Tensor


class TrainingOps(EagerOps):
    """One pass. Its keys and values are appended to `cached`, which the passes of a batch share."""

    def __init__(
        self,
        caches: Sequence[KvSpec],
        cached: dict[int, list[Cached]],
        tokens: torch.Tensor,
        positions: torch.Tensor,
        inputs: Sequence[torch.Tensor],
        visible: torch.Tensor | None = None,
        outputs: torch.Tensor | None = None,
    ) -> None:
        """`visible` is (rows, all keys so far and these): each row's text or block. Causality and windows are added."""
        super().__init__(caches, tokens, positions, inputs, outputs)
        self._cached, self._visible = cached, visible

    def _store(self, cache: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        self._cached.setdefault(cache, []).append(Cached(keys, values, self._positions))

    def _attend(self, queries: torch.Tensor, spec: AttentionSpec) -> torch.Tensor:
        assert self._visible is not None
        keys, values, positions = map(torch.cat, zip(*self._cached[spec.cache], strict=True))
        distances = self._positions[:, None] - positions
        visible = self._visible if spec.reach.looks_ahead else self._visible & (distances >= 0)
        if spec.reach.window:
            visible = visible & (distances.abs() < spec.reach.window)
        return attend(queries, keys, values, visible, spec.sinks)
