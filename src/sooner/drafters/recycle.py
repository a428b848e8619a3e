"""Guesses from what the model ranked highest the last times that it met the same one or two tokens."""

import heapq
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sooner.checks import check_integer
from sooner.drafters.base import DraftContext, Drafter, DraftHost, Outcome
from sooner.drafters.salts import DIGEST_BYTES, salt_digest
from sooner.sampling.sampler import Draw, Sampler
from sooner.tree import ROOT, DraftTree

FOLLOWERS = 4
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

_Key = tuple[bytes, int, int]
"""The partition, the token before the last or ANY, and the last token."""
_Entry = tuple[int, dict[int, float]]
"""Sightings, and each follower's mean probability."""


class RecycleDrafter(Drafter):
    """Learns from every verified node, rejected ones too. Keeps the `max_contexts` most recently seen contexts."""

    name = "recycle"
    remembers = True

    def __init__(self, *, max_contexts: int = 100_000) -> None:
        self._max_contexts = check_integer("recycle's max_contexts", max_contexts, 1)
        self._table: OrderedDict[_Key, _Entry] = OrderedDict()

    def attach(self, host: DraftHost) -> None:
        self._sampler = host.sampler or Sampler(host.threads)
        self._vocab_size = host.vocab_size

    def draft(self, contexts: Sequence[DraftContext]) -> list[DraftTree]:
        nothing = DraftTree()
        return [self._grow(context) if context.min_prob < USELESS_ABOVE else nothing for context in contexts]

    def observe(self, outcomes: Sequence[Outcome], logits: torch.Tensor | None) -> None:
        keys: list[_Key] = []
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

    def export_state(self) -> dict[str, NDArray[Any]]:
        """One row for each context, oldest first; unused places for followers have probability 0."""
        tokens = np.zeros((len(self._table), FOLLOWERS), np.int32)
        probs = np.zeros((len(self._table), FOLLOWERS), np.float32)
        for row, (_, followers) in enumerate(self._table.values()):
            tokens[row, : len(followers)], probs[row, : len(followers)] = list(followers), list(followers.values())
        return {
            "partitions": np.frombuffer(b"".join(key[0] for key in self._table), np.uint8).reshape(-1, DIGEST_BYTES),
            "contexts": np.array([key[1:] for key in self._table], np.int32).reshape(-1, 2),
            "sightings": np.array([sightings for sightings, _ in self._table.values()], np.int32),
            "tokens": tokens,
            "probs": probs,
        }

    def import_state(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Add the contexts from `export_state`. Malformed arrays raise ValueError and add nothing."""
        model = RecycleDrafter().export_state()
        count = len(np.atleast_1d(arrays.get("sightings", ())))
        for name, empty in model.items():
            if name not in arrays or (arrays[name].dtype, arrays[name].shape) != (
                empty.dtype,
                (count, *empty.shape[1:]),
            ):
                raise ValueError(f"{name} is missing, or has the wrong type or shape")
        tokens, probs = arrays["tokens"], arrays["probs"]
        if not (np.all(arrays["sightings"] > 0) and np.all((probs >= 0) & (probs <= 1)) and np.all(tokens >= 0)):
            raise ValueError("a count, token or probability is out of range")
        for partition, (before, last), sightings, ids, chances in zip(
            *(arrays[name].tolist() for name in model), strict=True
        ):
            followers = {
                token: prob for token, prob in zip(ids, chances, strict=True) if prob and token < self._vocab_size
            }
            self._store((bytes(partition), before, last), (sightings, followers))

    def _remember(self, key: _Key, tokens: list[int], probs: list[float]) -> None:
        entry = self._table.pop(key, None)
        if entry is None:
            self._store(key, (1, dict(zip(tokens, probs, strict=True))))
            return
        sightings = min(entry[0] + 1, MEMORY)
        followers = {token: prob - prob / sightings for token, prob in entry[1].items()}
        for token, prob in zip(tokens, probs, strict=True):
            followers[token] = followers.get(token, 0.0) + prob / sightings
        while len(followers) > FOLLOWERS:
            del followers[min(followers, key=followers.__getitem__)]
        self._table[key] = (sightings, followers)

    def _store(self, key: _Key, entry: _Entry) -> None:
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
