"""The suffix index for Python callers. It needs neither the engine nor PyTorch."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sooner import _suffix
from sooner.checks import check_integer
from sooner.drafters.base import Arrays
from sooner.drafters.partitions import salt_digest
from sooner.tree import DraftTree

TokenIds: TypeAlias = Sequence[int] | NDArray[np.integer[Any]]

DEFAULT_MAX_TOKENS = 1 << 21
STATE_TYPES = {"tokens": np.int32, "offsets": np.int64, "partitions": np.uint64}


@dataclass(frozen=True, slots=True)
class Drafts:
    """Trees end to end: tree i holds the nodes `offsets[i]:offsets[i + 1]`, likeliest first."""

    tokens: NDArray[np.int32]
    parents: NDArray[np.int32]
    probs: NDArray[np.float32]
    offsets: NDArray[np.int64]
    match_lengths: NDArray[np.int32]
    """The longest match behind each tree."""

    def trees(self) -> list[DraftTree]:
        tokens, parents, probs = self.tokens.tolist(), self.parents.tolist(), self.probs.tolist()
        spans = itertools.pairwise(self.offsets.tolist())
        return [DraftTree(tokens[begin:end], parents[begin:end], probs[begin:end]) for begin, end in spans]


class SuffixIndex:
    """Drafts from each request's own text and from the newest `max_tokens` tokens of all responses.

    With `asynchronous`, updates return at once and run on a native thread; the drafts are the same either way.
    If an update fails there, every later call raises RuntimeError. Threads may share an index, but not a request.
    In a forked child, the index goes on synchronously.
    """

    def __init__(self, max_tokens: int = DEFAULT_MAX_TOKENS, *, asynchronous: bool = False) -> None:
        self._native = _suffix.Index(check_integer("max_tokens", max_tokens, 0, _suffix.MAX_TOKENS))
        self._next_serial = itertools.count()
        self._active: dict[Hashable, int] = {}
        self._removable: dict[Hashable, int] = {}
        if asynchronous:
            self.run_in_background()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def shared_tokens(self) -> int:
        """How many tokens of responses are stored."""
        return self._native.shared_tokens()

    def start(
        self,
        request: Hashable,
        prompt: TokenIds,
        cache_salt: str | None = None,
        *,
        lazy: bool = False,
        removable: bool = False,
    ) -> None:
        """Begin a request. `lazy` indexes its text only after its first draft; `removable` allows `forget`."""
        if request in self._active:
            raise ValueError(f"request {request!r} is already active")
        serial = next(self._next_serial)
        self._native.start(serial, _flatten([prompt])[0], partition_of(cache_salt), lazy, removable)
        self._active[request] = serial
        if removable:
            self._removable[request] = serial

    def extend(self, requests: Sequence[Hashable], new_tokens: Sequence[TokenIds]) -> None:
        """Append output to each request."""
        self._native.extend(self._serials(requests), _flatten(new_tokens))

    def draft(
        self,
        requests: Sequence[Hashable],
        new_tokens: Sequence[TokenIds] | None = None,
        *,
        max_nodes: int | Sequence[int] = 32,
        max_depth: int | Sequence[int] = _suffix.MAX_NODES,
        min_prob: float | Sequence[float] = 0.1,
        node_cost: float | Sequence[float] = 0.0,
        branch: bool = True,
        contexts: Sequence[TokenIds] | None = None,
    ) -> Drafts:
        """One tree per request, after every earlier update. Each limit is one value, or one per request.

        `new_tokens` are appended first, and are indexed after the drafts are made, while the caller goes on:
        a request sees its own at once, and other requests see them from the next call.
        If a node's arithmetic is `node_cost` of a plain step, a tree ends where more would lower tokens per second.
        Without `branch` each tree is a chain. `contexts` are continued in place of the requests' own texts;
        otherwise the estimates learn from how each request's text goes on.
        """
        count = len(requests)
        flat = self._native.draft(
            self._serials(requests),
            _per_request("max_nodes", max_nodes, count, "i"),
            _per_request("max_depth", max_depth, count, "i"),
            _per_request("min_prob", min_prob, count, "d"),
            _per_request("node_cost", node_cost, count, "d"),
            branch,
            None if new_tokens is None else _flatten(new_tokens),
            None if contexts is None else _flatten(contexts),
        )
        return Drafts(*flat)

    def stop(self, request: Hashable) -> None:
        """End a request. Its response stays in the shared text."""
        [serial] = self._serials([request])
        del self._active[request]
        self._native.stop(serial)

    def forget(self, request: Hashable) -> None:
        """Withdraw a `removable` request's response from the shared text, with whatever it has yet to write."""
        if request not in self._removable:
            raise ValueError(f"request {request!r} has no removable response")
        self._native.forget(self._removable.pop(request))

    def preload(self, token_sequences: Iterable[TokenIds], cache_salt: str | None = None) -> None:
        """Store texts as if they were finished responses."""
        self.import_state(as_state(token_sequences, cache_salt))

    def export_state(self) -> dict[str, NDArray[Any]]:
        """The stored responses, oldest first: flat `tokens`, their `offsets`, and digests of their salts."""
        return dict(zip(STATE_TYPES, self._native.responses(), strict=True))

    def import_state(self, arrays: Arrays, vocab_size: int | None = None) -> None:
        """Add the responses from `export_state`. Malformed arrays raise ValueError and add nothing."""
        tokens, offsets, partitions = check_state(arrays)
        if vocab_size is not None and tokens.max(initial=0) >= vocab_size:
            raise ValueError(f"a suffix state holds token {tokens.max()}, beyond the vocabulary of {vocab_size}")
        self._native.add_responses((tokens, offsets), partitions)

    def run_in_background(self) -> None:
        """Become asynchronous, if not so already."""
        self._native.run_in_background()

    def flush(self) -> None:
        """Wait for every earlier update, and raise if one failed."""
        self._native.flush()

    def close(self) -> None:
        """Finish the updates and end the thread; the index goes on synchronously. Raises if an update failed."""
        self._native.close()
        self._native.flush()

    def _serials(self, requests: Sequence[Hashable]) -> array[int]:
        try:
            return array("q", [self._active[request] for request in requests])
        except KeyError as error:
            raise ValueError(f"request {error.args[0]!r} is not active") from None


def as_state(token_sequences: Iterable[TokenIds], cache_salt: str | None) -> dict[str, NDArray[Any]]:
    tokens, offsets = map(np.asarray, _flatten(token_sequences))
    partitions = np.full(len(offsets) - 1, partition_of(cache_salt), np.uint64)
    return {"tokens": tokens, "offsets": offsets, "partitions": partitions}


def check_state(arrays: Arrays) -> tuple[NDArray[np.int32], NDArray[np.int64], NDArray[np.uint64]]:
    """Its tokens, offsets and partitions. Malformed arrays raise ValueError."""
    if set(arrays) != set(STATE_TYPES):
        raise ValueError(f"a suffix state holds {sorted(STATE_TYPES)}, not {sorted(arrays)}")
    for name, dtype in STATE_TYPES.items():
        values = arrays[name]
        if not isinstance(values, np.ndarray) or values.ndim != 1 or values.dtype != dtype:
            raise ValueError(f"{name} of a suffix state must be a flat array of {dtype.__name__}")
    tokens, offsets, partitions = (np.require(arrays[name], requirements=["C", "A"]) for name in STATE_TYPES)
    if len(offsets) != len(partitions) + 1:
        raise ValueError("there must be one more offset than there are sequences")
    if offsets[0] != 0 or offsets[-1] != len(tokens) or np.any(offsets[1:] < offsets[:-1]):
        raise ValueError("offsets must rise from 0 to the number of tokens")
    return tokens, offsets, partitions


def partition_of(cache_salt: str | None) -> int:
    return int.from_bytes(salt_digest(cache_salt)[:8])


def _flatten(sequences: Iterable[TokenIds]) -> tuple[array[int], array[int]]:
    # Unlike NumPy, `array` refuses floats and overflow instead of converting them. It is also quicker to make.
    tokens, offsets = array("i"), [0]
    try:
        for sequence in sequences:
            if isinstance(sequence, list):
                tokens.fromlist(sequence)
            elif isinstance(sequence, np.ndarray) and sequence.dtype == np.int32 and sequence.ndim == 1:
                tokens.frombytes(sequence.tobytes())
            else:
                tokens.fromlist(sequence.tolist() if isinstance(sequence, np.ndarray) else list(sequence))
            offsets.append(len(tokens))
    except (TypeError, OverflowError) as error:
        raise ValueError(f"tokens must be a flat sequence of whole numbers below 2^31 ({error})") from None
    return tokens, array("q", offsets)


def _per_request(name: str, limit: float | Sequence[float], count: int, typecode: str) -> array[Any]:
    try:
        return array(typecode, limit) if isinstance(limit, Iterable) else array(typecode, [limit]) * count
    except (TypeError, OverflowError) as error:
        raise ValueError(f"{name} must be one number in range, or one per request ({error})") from None
