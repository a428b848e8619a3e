"""Guesses the text that is the same in every call of a tool."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from sooner.tree import ROOT, DraftTree

SOURCE = "format"
_CHANCE = 0.9
"""That a stretch goes on as it began. It might be prose that only looks like one."""
_LONGEST = 128
"""Matching a stretch that repeats itself takes the square of its length, in every step."""


class FixedText:
    def __init__(self, stretches: Iterable[Sequence[int]], markers: Collection[int]) -> None:
        """A stretch is recognised by its first two tokens, or by one that is a marker."""
        self._places: defaultdict[int, list[tuple[list[int], int]]] = defaultdict(list)
        for stretch in (list(one[:_LONGEST]) for one in stretches if one):
            for place in range(0 if stretch[0] in markers else 1, len(stretch) - 1):
                self._places[stretch[place]].append((stretch, place + 1))

    def after(self, tokens: list[int]) -> list[int]:
        """What all stretches have next whose beginning the tokens end with."""
        places = [(stretch, end) for stretch, end in self._places.get(tokens[-1], ()) if tokens[-end:] == stretch[:end]]
        longest = max((end for _, end in places), default=0)
        columns = zip(*(stretch[end:] for stretch, end in places if end == longest), strict=False)
        return [column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns)]


def with_fixed_text(tree: DraftTree, run: Sequence[int]) -> DraftTree:
    """The run, and the other guesses beside and below it."""
    joined = DraftTree(list(run), list(range(ROOT, len(run) - 1)), [_CHANCE] * len(run), [SOURCE] * len(run))
    twins = {node: place for place, node in enumerate(tree.follow(run))}
    places = {ROOT: ROOT} | twins
    for node, parent in enumerate(tree.parents):
        if node not in twins:
            places[node] = joined.add(tree.tokens[node], places[parent], min(tree.probs[node], _CHANCE))
            joined.sources.append(tree.sources[node])
    return joined
