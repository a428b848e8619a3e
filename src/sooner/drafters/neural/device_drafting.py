"""Grows trees on a GPU without waiting for it: the shapes are chosen first, and the tokens are fetched at the end."""

import time
from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, cast

import torch

from sooner.drafters.neural.tree_builder import DRAW_CHANCES, TreeBuilder, sites_of, weigh
from sooner.sampling.noise import Stream
from sooner.sampling.sampler import Ranking, Sampler
from sooner.tree import ROOT, DeviceProposals

if TYPE_CHECKING:
    from sooner.sampling.device import DeviceSampler

_SMOOTHING = 0.1


class DeviceDrafting:
    """Until `settle`, a node holds a placeholder token, and the chance that children of its rank usually have."""

    def __init__(self, sampler: Sampler, width: int, vocab_size: int) -> None:
        self.wait_seconds = 0.0
        """For each pass, beyond the time that it took to queue."""
        self._sampler, self._vocab_size = cast("DeviceSampler", sampler), vocab_size
        self._usual = [*DRAW_CHANCES, *(DRAW_CHANCES[-1] / rank for rank in range(2, width))][:width]
        self.begin()

    def begin(self) -> None:
        self._sampler.forget()
        self._passes = 0
        self._confidences: list[torch.Tensor] = []

    def rank(
        self,
        builders: Sequence[TreeBuilder],
        logits: torch.Tensor,
        confidences: torch.Tensor | None,
        sharpness: float,
        *,
        noisy: bool,
    ) -> list[Ranking]:
        width = len(self._usual)
        draws = [policy.draw(row, len(path), noisy=noisy) for policy, row, path in sites_of(builders)]
        placeholders = list(self._sampler.rank_ahead(logits, draws, width, sharpness))
        self._confidences += [] if confidences is None else [confidences]
        self._passes += 1
        # Without a first child, nothing would show that the drafter has become sure again.
        firsts = [max(self._usual[0], one.context.min_prob * (row == ROOT)) for one in builders for row in one.level]
        return [
            (placeholders[row * width : (row + 1) * width], [first, *self._usual[1:]])
            for row, first in enumerate(firsts)
        ]

    def add_sampled(self, builders: Sequence[TreeBuilder], logits: torch.Tensor) -> None:
        """One more node for each chain."""
        draws = [one.policy.keyed_draw(row, Stream.DRAFT, len(one.tree) - 1) for row, one in enumerate(builders)]
        placeholders, proposals = self._sampler.sample_ahead(logits, draws, self._vocab_size)
        for builder, placeholder, probs in zip(builders, placeholders, proposals, strict=True):
            tree = builder.tree
            tree.proposals[len(tree) - 1] = probs
            tree.add(placeholder, len(tree) - 1, 0.0)
        self._passes += 1

    def settle(self, builders: Sequence[TreeBuilder], *, are_ranked: bool) -> bool:
        """Fills in tokens and chances, and drops the nodes that have none. False if some logits were not finite."""
        started = time.perf_counter()
        tokens, chances, confidences = self._sampler.reveal(self._confidences)
        self.wait_seconds += _SMOOTHING * ((time.perf_counter() - started) / self._passes - self.wait_seconds)
        width = len(self._usual) if are_ranked else 1
        for row, confidence in enumerate(confidences):
            chances[row * width : (row + 1) * width] = weigh(chances[row * width : (row + 1) * width], confidence)
        for rank in range(width if are_ranked else 0):
            self._usual[rank] += _SMOOTHING * (fmean(chances[rank::width]) - self._usual[rank])

        for builder in builders:
            tree = builder.tree
            for node, (placeholder, parent) in enumerate(zip(tree.tokens, tree.parents, strict=True)):
                tree.tokens[node] = tokens[-1 - placeholder]
                tree.probs[node] = chances[-1 - placeholder] * (1.0 if parent == ROOT else tree.probs[parent])
            builder.fed.tokens = [tokens[-1 - placeholder] for placeholder in builder.fed.tokens]
            builder.tree = tree.select([node for node, prob in enumerate(tree.probs) if prob > 0])
            if tree.proposals:
                builder.tree.proposals = DeviceProposals(tree.proposals)
        return all(chances[::width])
