"""Fits a tree of guesses to a request's grammar."""

import heapq
import time
from collections import defaultdict

from sooner.sampling.places import Place
from sooner.tree import ROOT, DraftTree

SOURCE = "grammar"
GUESS_SECONDS = 0.01
"""The CPU time after which the less likely guesses are left out."""
_UNGUESSED = -2


def constrain(tree: DraftTree, start: Place, max_nodes: int, max_depth: int, min_prob: float) -> DraftTree:
    """The legal guesses, likeliest first, with the tokens that the grammar forces added wherever they follow."""
    children = defaultdict(list)
    for node, parent in enumerate(tree.parents):
        children[parent].append(node)
    legal = DraftTree()
    frontier: list[tuple[float, int, int, int, int, str, Place]] = []

    def offer(guess: int, node: int, depth: int, prob: float, place: Place) -> None:
        if forced := place.forced:
            twin = next((child for child in children[guess] if tree.tokens[child] == forced[0]), _UNGUESSED)
            heapq.heappush(frontier, (-prob, node, forced[0], twin, depth, SOURCE, place))
            return
        above = 1.0 if guess in (ROOT, _UNGUESSED) else max(tree.probs[guess], 1e-30)
        for child in children[guess]:
            chance, token = prob * min(tree.probs[child] / above, 1.0), tree.tokens[child]
            if chance >= min_prob and place.allows(token):
                heapq.heappush(frontier, (-chance, node, token, child, depth, tree.sources[child], place))

    deadline = time.process_time() + GUESS_SECONDS
    offer(ROOT, ROOT, 1, 1.0, start)
    while frontier and len(legal) < max_nodes:
        negated, parent, token, guess, depth, source, place = heapq.heappop(frontier)
        node = legal.add(token, parent, -negated)
        legal.sources.append(source)
        if depth < max_depth and time.process_time() < deadline:
            offer(guess, node, depth + 1, -negated, place.glance(token))
    return legal
