"""The recycle drafter's table as arrays, and how its new entries join those of a draft store."""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from sooner.drafters.base import Arrays
from sooner.drafters.partitions import DIGEST_BYTES

FOLLOWERS = 4
_ROWS_AT_ONCE = 128
_PAUSE_SECONDS = 0.0002

Key = tuple[bytes, int, int]
"""The partition, the token before the last or ANY, and the last token."""
Entry = tuple[int, dict[int, float]]
"""Sightings, and each follower's mean probability. An entry is replaced, never changed."""


def encode(items: Iterable[tuple[Key, Entry]]) -> Arrays:
    """One row for each context; unused places for followers have probability 0."""
    rows = list(items)
    tokens = np.zeros((len(rows), FOLLOWERS), np.int32)
    probs = np.zeros((len(rows), FOLLOWERS), np.float32)
    for row, (_, (_, followers)) in enumerate(rows):
        tokens[row, : len(followers)], probs[row, : len(followers)] = list(followers), list(followers.values())
    return {
        "partitions": np.frombuffer(b"".join(key[0] for key, _ in rows), np.uint8).reshape(-1, DIGEST_BYTES),
        "contexts": np.array([key[1:] for key, _ in rows], np.int32).reshape(-1, 2),
        "sightings": np.array([sightings for _, (sightings, _) in rows], np.int32),
        "tokens": tokens,
        "probs": probs,
    }


_EMPTY = encode([])


def decode(arrays: Arrays, vocab_size: int) -> Iterator[tuple[Key, Entry]]:
    """Malformed arrays raise ValueError before any entry."""
    _check(arrays)
    for partition, (before, last), sightings, ids, chances in zip(
        *(arrays[name].tolist() for name in _EMPTY), strict=True
    ):
        followers = {token: prob for token, prob in zip(ids, chances, strict=True) if prob and token < vocab_size}
        yield (bytes(partition), before, last), (sightings, followers)


class RecycleJournal:
    """Of several engines' entries for one context, the store keeps that with most sightings, or else the newest."""

    def __init__(self, max_contexts: int) -> None:
        self._max_contexts = max_contexts
        self._lock = threading.Lock()
        self._news: OrderedDict[Key, Entry] = OrderedDict()
        self._collected = _EMPTY

    def note(self, key: Key, entry: Entry) -> None:
        with self._lock:
            self._news[key] = entry
            self._news.move_to_end(key)
            if len(self._news) > self._max_contexts:
                self._news.popitem(last=False)

    def collect(self) -> bool:
        with self._lock:
            news, self._news = self._news, OrderedDict()
        parts = []
        while news:
            parts.append(encode(news.popitem(last=False) for _ in range(min(len(news), _ROWS_AT_ONCE))))
            time.sleep(_PAUSE_SECONDS)  # Or each of a step's native calls would wait milliseconds to get the GIL back.
        if parts:
            self._collected = self._join([self._collected, *parts])
        return len(self._collected["sightings"]) > 0

    def merge(self, stored: Arrays | None) -> Arrays:
        if stored is None:
            return self._collected
        _check(stored)
        return self._join([stored, self._collected])

    def mark_saved(self) -> None:
        self._collected = _EMPTY

    def _join(self, parts: Sequence[Arrays]) -> Arrays:
        """Oldest first, as each part is, and as they are among themselves."""
        arrays = {name: np.concatenate([part[name] for part in parts]) for name in _EMPTY}
        keys = np.hstack([arrays["partitions"].view(np.int64), arrays["contexts"].view(np.int64)])
        order = np.lexsort([arrays["sightings"], *keys.T])
        starts = np.flatnonzero(np.append(True, np.diff(keys[order], axis=0).any(axis=1)))
        best, last_seen = order[np.append(starts[1:], len(order)) - 1], np.maximum.reduceat(order, starts)
        rows = best[last_seen.argsort()][-self._max_contexts :]
        return {name: array[rows] for name, array in arrays.items()}


def _check(arrays: Arrays) -> None:
    count = len(np.atleast_1d(arrays.get("sightings", ())))
    for name, empty in _EMPTY.items():
        if name not in arrays or (arrays[name].dtype, arrays[name].shape) != (empty.dtype, (count, *empty.shape[1:])):
            raise ValueError(f"{name} is missing, or has the wrong type or shape")
    tokens, probs = arrays["tokens"], arrays["probs"]
    if not (np.all(arrays["sightings"] > 0) and np.all((probs >= 0) & (probs <= 1)) and np.all(tokens >= 0)):
        raise ValueError("a count, token or probability is out of range")
