"""Drafters that know the answers."""

import random
from collections.abc import Iterable, Sequence

from sooner import DraftContext, Drafter, DraftTree, Reply
from sooner.tree import ROOT


class Guesser(Drafter):
    """Each guess of its chains is right at a set rate, if those before it were. Decoys branch off at random."""

    def __init__(self, replies: Iterable[Reply], rate: float, depth: int, decoys: int = 0) -> None:
        self._texts = {reply.seed: reply.prompt_token_ids + reply.token_ids for reply in replies}
        self._rate, self._depth, self._decoys = rate, depth, decoys
        self._random = random.Random(0)

    def draft(self, contexts: Sequence[DraftContext]) -> list[DraftTree]:
        return [
            self._tree(self._texts[one.seed][len(one.tokens) :][: min(self._depth, one.max_depth)]) for one in contexts
        ]

    def _tree(self, future: list[int]) -> DraftTree:
        tree, tip, chance = DraftTree(), ROOT, 1.0
        for token in future:
            chance *= self._rate
            for _ in range(self._decoys):  # They come first, and some are likelier, so that the true path is scattered.
                parent = self._random.randrange(ROOT, len(tree))
                above = 1.0 if parent == ROOT else tree.probs[parent]
                tree.add(self._random.choice(future) ^ 1, parent, above * self._random.uniform(0.5, 1))
            tip = tree.add(token if self._random.random() < self._rate else token ^ 1, tip, chance)
        return tree


def first_difference(replies: Sequence[Reply], expected: Sequence[Reply]) -> str | None:
    for number, (reply, other) in enumerate(zip(replies, expected, strict=True)):
        for name in ("token_ids", "logprobs"):
            if (ours := list(getattr(reply, name) or ())) != (theirs := list(getattr(other, name) or ())):
                place = next((at for at, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]), -1)
                return f"request {number} has other {name} from token {place} on"
    return None
