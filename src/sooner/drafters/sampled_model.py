"""A draft model that samples its guesses, for the verifiers that weigh them against the target."""

import functools
import heapq
from collections.abc import Mapping

from sooner.drafters.draft_model import DraftModel, Growth
from sooner.sampling.policy import rank_guesses
from sooner.sampling.sampler import Row, on_host
from sooner.tree import ROOT

DRAW_CHANCES = (0.72, 0.12, 0.05)
"""How often a small model's first, second and third draws are the ones accepted."""


@functools.lru_cache(maxsize=256)
def fixed_shape(max_nodes: int, max_depth: int, branches: bool) -> Mapping[tuple[int, ...], int]:
    """The number of children under each path of draw orders. It is settled before any token is drawn."""
    children: dict[tuple[int, ...], int] = {}
    frontier: list[tuple[float, tuple[int, ...]]] = [(-1.0, ())]
    for _ in range(max_nodes + 1):
        if not frontier:
            break
        negated, place = heapq.heappop(frontier)
        if place:
            children[place[:-1]] = place[-1] + 1
        for order, chance in enumerate(DRAW_CHANCES[: None if branches else 1] if len(place) < max_depth else ()):
            heapq.heappush(frontier, (negated * chance, (*place, order)))
    return children


class SampledDraftModel(DraftModel):
    samples = True

    def _grow(self, growths: list[Growth]) -> None:
        shapes = {
            growth: fixed_shape(growth.context.max_nodes, growth.max_depth, self._may_branch(growth.context))
            for growth in growths
        }
        segments = self._first_segments(growths)
        level: dict[Growth, dict[int, tuple[int, ...]]] = {growth: {ROOT: ()} for growth in growths}
        while level:
            rows = iter(on_host(self._forward(segments)))
            below: dict[Growth, dict[int, tuple[int, ...]]] = {}
            for growth, places in level.items():
                for node, place in places.items():
                    for order, child in enumerate(self._draw(growth, node, next(rows), shapes[growth][place])):
                        if (*place, order) in shapes[growth]:
                            below.setdefault(growth, {})[child] = (*place, order)
            level = below
            segments = [growth.feed(list(places)) for growth, places in level.items()]

    def _draw(self, growth: Growth, node: int, logits: Row, count: int) -> list[int]:
        policy, _, path = site = growth.site(0, node)
        if policy.temperature == 0:  # There is nothing to draw, so the likeliest tokens are guessed.
            [(tokens, chances)] = rank_guesses(logits[None], [site], count, 1.0, noisy=False)
            above = 1.0 if node == ROOT else growth.tree.probs[node]
            children = [growth.tree.add(token, node, above * p) for token, p in zip(tokens, chances, strict=True)]
        else:
            probs = policy.probs(logits, path, is_draft=True)
            children = [] if probs is None else growth.context.sample_children(growth.tree, node, probs, count)
        if not children and not policy.fault:
            self._warn_of_logits()
        return children
