"""EAGLE-3, with the dynamic tree of EAGLE-2."""

from collections.abc import Sequence

import torch

from sooner.drafters.base import DraftContext
from sooner.drafters.growing import Level
from sooner.drafters.growth import Growth
from sooner.drafters.learned.base import LearnedDrafter, chain
from sooner.models.learned.eagle import EagleNetwork
from sooner.tree import ROOT


class EagleDrafter(LearnedDrafter):
    """Each pass expands the ten likeliest leaves by ten children, and the likeliest nodes of all are verified."""

    width = 10
    depth = 8  # Training unrolls seven steps at most.

    def __init__(self, network: EagleNetwork, name: str, *, branches: bool = True, samples: bool = False) -> None:
        super().__init__(network, name, branches=branches, samples=samples)
        self._network = network

    def _guess_slots(self, max_nodes: int) -> int:
        return max(self.width * (self.depth - 1), max_nodes * self.samples)

    def _begin(self, context: DraftContext, place: int) -> Growth:
        pages, slots = self._pages(context, place), self._guess_slots(context.max_nodes)
        return Growth(context, self.depth, branches=self._branches, pages=pages, slots=slots)

    def _absorb(self, ranges: Sequence[tuple[DraftContext, int, int]], outputs: int = 0) -> Sequence[torch.Tensor]:
        # No state comes before the first token.
        segments = [chain(context, max(start, 1), end, outputs) for context, start, end in ranges if end > 1]
        return self._network.from_features(
            segments, *self._features.read(self.config.feature_layers, segments, shift=1)
        )

    def _root_logits(self, growths: Sequence[Growth]) -> torch.Tensor:
        ranges = [(growth.context, self._progress.first_missing(growth.context), growth.start) for growth in growths]
        logits, states = self._absorb(ranges, outputs=1)
        for growth, state in zip(growths, states.clone(), strict=True):
            self._progress.advance(growth.context, growth.start)
            growth.states[ROOT] = state
        return self._network.widen(logits)

    def _logits_below(self, level: Level) -> torch.Tensor:
        rows = [(growth, node) for growth, nodes in level.items() for node in nodes]
        above = torch.stack([growth.states[growth.tree.parents[node]] for growth, node in rows])
        logits, states = self._network.from_states([growth.feed(nodes) for growth, nodes in level.items()], above)
        for (growth, node), state in zip(rows, states.clone(), strict=True):
            growth.states[node] = state
        return self._network.widen(logits)
