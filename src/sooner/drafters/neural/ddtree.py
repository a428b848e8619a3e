"""DDTree: the likeliest paths through independent distributions, one for each position."""

from collections.abc import Sequence
from heapq import heappop, heappush, heapreplace

from sooner.tree import ROOT, DraftTree


def best_paths(
    ranked: Sequence[tuple[Sequence[int], Sequence[float]]], max_nodes: int, min_prob: float = 0.0
) -> DraftTree:
    """`ranked` has tokens and their probabilities for each position, likeliest first, and at least one.

    A node's successors are its next sibling and its first child, so each node taken adds at most two to the heap.
    """
    tree = DraftTree()
    tokens, parents, probs = tree.tokens, tree.parents, tree.probs
    # (-probability, parent, depth, rank, -parent's probability)
    heap = [(-ranked[0][1][0], ROOT, 0, 0, -1.0)] if ranked else []
    deepest, floor = len(ranked) - 1, -min_prob
    for node in range(max_nodes):
        if not heap or heap[0][0] > floor:
            break
        negated, parent, depth, rank, above = heap[0]
        ids, chances = ranked[depth]
        tokens.append(ids[rank])
        parents.append(parent)
        probs.append(-negated)
        if (rank := rank + 1) < len(ids):
            heapreplace(heap, (above * chances[rank], parent, depth, rank, above))
        else:
            heappop(heap)
        if depth < deepest:
            heappush(heap, (negated * ranked[depth + 1][1][0], node, depth + 1, 0, negated))
    return tree
