"""One request's tree while a network grows it."""

import functools
import heapq
import math
from collections.abc import Mapping, Sequence
from typing import Any

from sooner.backends.base import Segment
from sooner.drafters.base import DraftContext
from sooner.sampling.policy import Site
from sooner.tree import ROOT, DraftTree

FIRST_CHILD = 0.75
"""A typical best child's share of its parent's chance, by which expanding a node is judged."""
DRAW_CHANCES = (0.72, 0.12, 0.05)
"""How often a small model's first, second and third draws are the ones accepted."""


class TreeBuilder:
    def __init__(
        self, context: DraftContext, max_depth: int, *, branches: bool, pages: Sequence[int], slots: int
    ) -> None:
        """Up to `slots` nodes can run through the network, with their KV in `pages` after the request's tokens."""
        assert context.policy is not None
        self.context, self.policy = context, context.policy
        self.start = len(context.tokens)
        self.max_depth = min(context.max_depth, max_depth)
        self.branches = branches and context.may_branch
        self.pages = pages
        self.tree = DraftTree()
        self.fed = DraftTree()
        """The nodes that ran through the network, in the order of their slots."""
        self.states: dict[int, Any] = {}
        """Whatever the drafter keeps about a node."""
        self._room = slots
        self._slots = {ROOT: ROOT}
        self._leaves: list[tuple[float, int]] = []

    def site(self, row: int, node: int) -> Site:
        return Site(self.policy, row, self.tree.tokens_to(node))

    def add_children(self, node: int, depth: int, tokens: Sequence[int], probs: Sequence[float]) -> None:
        above = 1.0 if node == ROOT else self.tree.probs[node]
        for token, prob in zip(tokens[: None if self.branches else 1], probs, strict=False):
            if prob > 0 and above * prob >= self.context.min_prob:
                child = self.tree.add(token, node, above * prob)
                if depth < self.max_depth:
                    heapq.heappush(self._leaves, (-above * prob, child))

    def promising(self, beam: int) -> tuple[list[int], float]:
        """The leaves whose children could be verified, and the tokens that those are expected to add."""
        floor = max(2 * self.context.min_prob, self._entry_price())
        nodes: list[int] = []
        gain = 0.0
        while self._leaves and len(nodes) < min(beam, self._room) and -self._leaves[0][0] * FIRST_CHILD > floor:
            negated, node = heapq.heappop(self._leaves)
            nodes.append(node)
            gain += -negated * FIRST_CHILD - floor
        self._room -= len(nodes)
        return nodes, gain

    def _entry_price(self) -> float:
        """To be verified, a new node must pay for a further row, or displace a node."""
        prices, most = self.context.node_prices or [0.0], self.context.max_nodes
        probs = [*heapq.nlargest(most, self.tree.probs), 0.0][:most]
        return min(max(prob, prices[min(place, len(prices) - 1)]) for place, prob in enumerate(probs))

    def feed(self, nodes: list[int]) -> Segment:
        for node in nodes:
            self._slots[node] = self.fed.add(self.tree.tokens[node], self._slots[self.tree.parents[node]], 0.0)
        return Segment(self.pages, self.start, self.fed.tokens[-len(nodes) :], self.fed.parents, len(nodes))


def weigh(probs: list[float], confidence: float) -> list[float]:
    """Children's chances, given the log-odds of the first. The others share what that leaves, and none overtakes it."""
    if not probs or not probs[0] or math.isnan(confidence):
        return probs
    first = math.tanh(confidence / 2) / 2 + 0.5
    share = (1 - first) / max(1 - probs[0], 1e-6)
    return [first, *(min(prob * share, first) for prob in probs[1:])]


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
