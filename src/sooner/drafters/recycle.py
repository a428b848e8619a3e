"""Guesses from what the model ranked highest the last times that it met the same one or two tokens."""

import heapq
from collections import OrderedDict
from collections.abc import Sequence

import torch

from sooner.checks import check_integer
from sooner.drafters.base import Arrays, DraftContext, Drafter, DraftHost, Outcome
from sooner.drafters.partitions import salt_digest
from sooner.drafters.recycle_state import FOLLOWERS, Entry, Key, RecycleJournal, decode, encode
from sooner.sampling.sampler import Draw, Sampler
from sooner.tree import ROOT, DraftTree

SHARPNESS = 1.5
"""Between the model's own distribution, which suits sampling, and its argmax, which suits greedy decoding."""
MEMORY = 6
"""Sightings of a context that are averaged; older ones fade."""
PAIR_DOUBT, SINGLE_DOUBT = 1.0, 2.5
"""After n sightings, a context's followers are believed n / (n + doubt) of the way."""
USELESS_ABOVE = 0.3
"""Recycled guesses are seldom likelier than this, so at a higher price the logits are not even read."""
MIN_PROB = 0.03
ANY = -1


class RecycleDrafter(Drafter):
    """Learns from every verified node, rejected ones too. Keeps the `max_contexts` most recently seen contexts."""

    name = "recycle"
    remembers = True
    observes_at_rest = False

    def __init__(self, *, max_contexts: int = 100_000) -> None:
        self._max_contexts = check_integer("recycle's max_contexts", max_contexts, 1)
        self._table: OrderedDict[Key, Entry] = OrderedDict()
        self._journal: RecycleJournal | None = None

    def attach(self, host: DraftHost) -> None:
        self._sampler = host.sampler or Sampler(host.threads)
        self._vocab_size = host.vocab_size

    def draft(self, contexts: Sequence[DraftContext]) -> list[DraftTree]:
        nothing = DraftTree()
        return [self._grow(context) if context.min_prob < USELESS_ABOVE else nothing for context in contexts]

    def observe(self, outcomes: Sequence[Outcome], logits: torch.Tensor | None) -> None:
        keys: list[Key] = []
        draws: list[Draw] = []
        for outcome in outcomes:
            context, tree = outcome.context, outcome.tree
            if context.min_prob >= USELESS_ABOVE:
                continue
            partition, root = salt_digest(context.params.cache_salt), len(context.tokens) - len(outcome.new_tokens) - 1
            keys.append((partition, context.tokens[root - 1] if root else ANY, context.tokens[root]))
            for token, parent in zip(tree.tokens, tree.parents, strict=True):
                keys.append((partition, context.tokens[root] if parent == ROOT else tree.tokens[parent], token))
            draws += map(Draw, range(outcome.first_row, outcome.first_row + 1 + len(tree)))
        if logits is None or not draws:
            return
        for key, (tokens, probs) in zip(keys, self._sampler.rank(logits, draws, FOLLOWERS, SHARPNESS), strict=True):
            self._remember(key, tokens, probs)
            self._remember((key[0], ANY, key[2]), tokens, probs)

    def export_state(self) -> Arrays:
        """The contexts, oldest first."""
        return encode(self._table.items())

    def import_state(self, arrays: Arrays) -> None:
        """Add the contexts from `export_state`. Malformed arrays raise ValueError and add nothing."""
        for key, entry in decode(arrays, self._vocab_size):
            self._store(key, entry)

    def start_journal(self) -> RecycleJournal:
        self._journal = RecycleJournal(self._max_contexts)
        for key, entry in self._table.items():
            self._journal.note(key, entry)
        return self._journal

    def _remember(self, key: Key, tokens: list[int], probs: list[float]) -> None:
        entry = self._table.pop(key, None)
        entry = (1, dict(zip(tokens, probs, strict=True))) if entry is None else _average(entry, tokens, probs)
        self._store(key, entry)
        if self._journal:
            self._journal.note(key, entry)

    def _store(self, key: Key, entry: Entry) -> None:
        self._table[key] = entry
        if len(self._table) > self._max_contexts:
            self._table.popitem(last=False)

    def _followers(self, partition: bytes, before: int, last: int) -> dict[int, float]:
        """The pair's followers, with the single token's filling what doubt leaves."""
        mixed: dict[int, float] = {}
        unexplained = 1.0
        for key, doubt in (((partition, before, last), PAIR_DOUBT), ((partition, ANY, last), SINGLE_DOUBT)):
            if entry := self._table.get(key):
                weight = unexplained * entry[0] / (entry[0] + doubt)
                unexplained -= weight
                for token, prob in entry[1].items():
                    mixed[token] = mixed.get(token, 0.0) + weight * prob
        return mixed

    def _grow(self, context: DraftContext) -> DraftTree:
        partition, floor = salt_digest(context.params.cache_salt), max(context.min_prob, MIN_PROB)
        tree = DraftTree()
        frontier: list[tuple[float, int, int, int]] = []
        node, prob, last = ROOT, 1.0, context.tokens[-1]
        before = context.tokens[-2] if len(context.tokens) > 1 else ANY
        while len(tree) < context.max_nodes:
            for token, chance in self._followers(partition, before, last).items():
                if prob * chance >= floor:
                    heapq.heappush(frontier, (-prob * chance, node, last, token))
            if not frontier:
                break
            negated, parent, before, last = heapq.heappop(frontier)
            node, prob = tree.add(last, parent, -negated), -negated
        return tree


def _average(entry: Entry, tokens: list[int], probs: list[float]) -> Entry:
    sightings = min(entry[0] + 1, MEMORY)
    followers = {token: prob - prob / sightings for token, prob in entry[1].items()}
    for token, prob in zip(tokens, probs, strict=True):
        followers[token] = followers.get(token, 0.0) + prob / sightings
    while len(followers) > FOLLOWERS:
        del followers[min(followers, key=followers.__getitem__)]
    return sightings, followers
