"""DFlash and DSpark."""

import itertools
from collections.abc import Sequence

import torch

from sooner.backends.memory import upload
from sooner.drafters.ahead import Lookahead
from sooner.drafters.base import DraftContext
from sooner.drafters.growing import SHARPNESS, Level
from sooner.drafters.growth import Growth
from sooner.drafters.learned.base import LearnedDrafter, chain
from sooner.drafters.learned.ddtree import best_paths
from sooner.models.learned.block import BlockNetwork
from sooner.tree import ROOT

MAX_SIBLINGS = 128
"""As many as the native ranking gives. Any further token has less than that share of its parent's chance."""


class BlockDrafter(LearnedDrafter):
    """One pass gives logits for each slot of a block.

    DFlash's slots are independent, and make a DDTree. DSpark corrects a slot's logits by the token before it, so its
    tree grows node by node, each from its own parent, without running the backbone again.
    """

    width = 8

    def __init__(self, network: BlockNetwork, name: str, *, branches: bool = True, samples: bool = False) -> None:
        super().__init__(network, name, branches=branches, samples=samples)
        self._network = network
        self.depth = network.depth
        self.reads_stand_ins = network.is_conditional or samples  # A DDTree takes one pass, and waits once anyway.

    def _guess_slots(self, max_nodes: int) -> int:
        return self.config.block_size

    def _begin(self, context: DraftContext, place: int) -> Growth:
        pages, slots = self._pages(context, place), 2 * context.max_nodes
        return Growth(context, self.depth, branches=self._branches, pages=pages, slots=slots)

    def _absorb(self, ranges: Sequence[tuple[DraftContext, int, int]]) -> None:
        if segments := [chain(context, start, end) for context, start, end in ranges if start < end]:
            self._network.cache_context(segments, *self._features.read(self.config.feature_layers, segments, shift=0))

    def _guess_blocks(self, growths: Sequence[Growth]) -> None:
        self._absorb([(one.context, self._progress.first_missing(one.context), one.start - 1) for one in growths])
        places = [(growth.pages, growth.start - 1, growth.context.tokens[-1]) for growth in growths]
        self._logits, self._states = self._network.guess(places)
        for place, growth in enumerate(growths):
            self._progress.advance(growth.context, growth.start - 1)
            growth.states[ROOT] = place * self.depth

    def _grow_ranked(self, growths: Sequence[Growth], lookahead: Lookahead | None = None) -> None:
        if self._network.is_conditional:
            super()._grow_ranked(growths, lookahead)
            return
        self._guess_blocks(growths)
        draws = [
            growth.policy.draw(growth.states[ROOT] + depth, depth, noisy=self._shares_noise)
            for growth in growths
            for depth in range(growth.max_depth)
        ]
        widths = [_siblings(growth) for growth in growths]
        rows = iter(growths[0].policy.sampler.rank(self._network.widen(self._logits), draws, max(widths), SHARPNESS))
        for growth, width in zip(growths, widths, strict=True):
            ranked = [(tokens[:width], probs) for tokens, probs in itertools.islice(rows, growth.max_depth)]
            if len(sound := list(itertools.takewhile(lambda row: row[0], ranked))) < len(ranked):
                self._warn_of_logits()
            growth.tree = best_paths(sound, growth.context.max_nodes, growth.context.min_prob)

    def _root_logits(self, growths: Sequence[Growth]) -> torch.Tensor:
        self._guess_blocks(growths)
        return self._logits_below({growth: [ROOT] for growth in growths})

    def _logits_below(self, level: Level) -> torch.Tensor:
        rows, previous = self._slots([(growth, node) for growth, nodes in level.items() for node in nodes])
        return self._network.widen(self._logits[rows] + self._network.markov_bias(self._states[rows], previous))

    def _confidences(self, parents: Sequence[tuple[Growth, int]]) -> torch.Tensor | None:
        rows, previous = self._slots(parents)
        return self._network.confidences(self._states[rows], previous)

    def _slots(self, parents: Sequence[tuple[Growth, int]]) -> tuple[torch.Tensor, Sequence[int]]:
        rows, previous = zip(*itertools.starmap(_slot_after, parents), strict=True)
        return upload(rows, self._network.device), previous


def _siblings(growth: Growth) -> int:
    context = growth.context
    return min(context.max_nodes, int(1 / max(context.min_prob, 1 / MAX_SIBLINGS)) or 1) if growth.branches else 1


def _slot_after(growth: Growth, node: int) -> tuple[int, int]:
    """The row of the block that predicts a node's children, and the node's token."""
    path = growth.tree.spell(node)
    return growth.states[ROOT] + len(path), (path or growth.context.tokens)[-1]
