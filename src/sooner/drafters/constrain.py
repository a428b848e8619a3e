"""Fits a tree of guesses to a request's grammar."""

import heapq
from collections import defaultdict

from sooner.sampling.grammar import GrammarState
from sooner.tree import ROOT, DraftTree

SOURCE = "grammar"
_UNGUESSED = -2


def constrain(tree: DraftTree, start: GrammarState, max_nodes: int, max_depth: int, min_prob: float) -> DraftTree:
    """The legal guesses, likeliest first, with the tokens that the grammar forces added wherever they follow."""
    children = defaultdict(list)
    for node, parent in enumerate(tree.parents):
        children[parent].append(node)
    legal = DraftTree()
    frontier: list[tuple[float, int, int, int, int, str, GrammarState]] = []

    def offer(guess: int, node: int, depth: int, prob: float, state: GrammarState) -> None:
        if forced := state.forced():
            twin = next((child for child in children[guess] if tree.tokens[child] == forced[0]), _UNGUESSED)
            heapq.heappush(frontier, (-prob, node, forced[0], twin, depth, SOURCE, state))
            return
        above = 1.0 if guess in (ROOT, _UNGUESSED) else max(tree.probs[guess], 1e-30)
        for child in children[guess]:
            chance, token = prob * min(tree.probs[child] / above, 1.0), tree.tokens[child]
            if chance >= min_prob and state.allows(token):
                heapq.heappush(frontier, (-chance, node, token, child, depth, tree.sources[child], state))

    # The request's own state sees only the calls that plain decoding makes.
    offer(ROOT, ROOT, 1, 1.0, start.copy())
    while frontier and len(legal) < max_nodes:
        negated, parent, token, guess, depth, source, state = heapq.heappop(frontier)
        node = legal.add(token, parent, -negated)
        legal.sources.append(source)
        if depth < max_depth:
            offer(guess, node, depth + 1, -negated, state.after(token))
    return legal
