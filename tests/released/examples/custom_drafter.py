"""A drafter of your own: it guesses that each token is followed by what most often followed it so far.

sooner run MODEL PROMPT --draft examples/custom_drafter.py:Bigrams:depth=6
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise

from sooner import DraftContext, Drafter, DraftTree


class Bigrams(Drafter):
    def __init__(self, depth: int = 4) -> None:
        self.depth = depth

    def draft(self, contexts: Sequence[DraftContext]) -> list[DraftTree]:
        return [self.guess(context.tokens, min(self.depth, context.max_depth)) for context in contexts]

    def guess(self, tokens: list[int], depth: int) -> DraftTree:
        followers: defaultdict[int, Counter[int]] = defaultdict(Counter)
        for token, follower in pairwise(tokens):
            followers[token][follower] += 1

        tree, node, prob, token = DraftTree(), -1, 1.0, tokens[-1]  # A parent of -1 is the request's last token.
        while len(tree) < depth and (seen := followers[token]):
            [(token, count)] = seen.most_common(1)
            prob *= count / (seen.total() + 1)  # A rough chance will do: the engine calibrates it.
            node = tree.add(token, node, prob)
        return tree
