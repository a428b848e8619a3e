"""ArcticInference's suffix-decoding interface over Sooner's index: its signatures and errors, with Sooner's drafts."""

import math
from collections.abc import Hashable, KeysView, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sooner import _suffix
from sooner.drafters.suffix.index import DEFAULT_MAX_TOKENS, SuffixIndex, TokenIds

__all__ = ["SuffixDecodingCache", "SuffixDecodingDraft"]


@dataclass
class SuffixDecodingDraft:
    """Guessed tokens, parents first. Parent -1 is the context; `score` is the expected number accepted."""

    token_ids: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    probs: list[float] = field(default_factory=list)
    score: float = 0.0
    match_len: int = 0

    @staticmethod
    def from_native(draft: Any) -> "SuffixDecodingDraft":
        """A copy of any object that has these five attributes."""
        return SuffixDecodingDraft(
            list(draft.token_ids), list(draft.parents), list(draft.probs), draft.score, draft.match_len
        )


class SuffixDecodingCache:
    """Drafts from each request's text and from the responses of the newest `max_cached_requests` requests.

    A negative `max_cached_requests` sets no limit, and 0 shares nothing. Responses are also bounded by `max_tokens`.
    `max_tree_depth` limits the context that is matched, not the draft.
    """

    def __init__(
        self,
        max_tree_depth: int = 64,
        max_cached_requests: int = -1,
        *,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        asynchronous: bool = False,
    ) -> None:
        if max_cached_requests >= 2**31:
            raise ValueError(f"max_cached_requests must be below 2^31, not {max_cached_requests}")
        if max_tree_depth < 1:
            raise ValueError(f"max_tree_depth must be at least 1, not {max_tree_depth}")
        self._max_tree_depth = max_tree_depth
        self._max_cached_requests = max_cached_requests
        self._index = SuffixIndex(max_tokens if max_cached_requests else 0, asynchronous=asynchronous)
        self._active: dict[Hashable, None] = {}
        self._cached: dict[Hashable, None] = {}

    @property
    def max_tree_depth(self) -> int:
        return self._max_tree_depth

    @property
    def max_cached_requests(self) -> int:
        return self._max_cached_requests

    @property
    def active_requests(self) -> KeysView[Hashable]:
        """A live view of the requests that have started and not stopped."""
        return self._active.keys()

    @property
    def cached_requests(self) -> KeysView[Hashable]:
        """A live view of the requests whose responses are shared, oldest first."""
        return self._cached.keys()

    def start_request(self, req_id: Hashable, prompt_token_ids: TokenIds) -> None:
        """Begin a request, evicting any cached response with its id, and the oldest one if the cache is full."""
        if req_id in self._active:
            raise ValueError(f"request {req_id!r} is already active")
        _check_array(prompt_token_ids)
        if req_id in self._cached:
            self.evict_cached_response(req_id)
        is_cached = self._max_cached_requests != 0
        self._index.start(req_id, prompt_token_ids, removable=is_cached)
        self._active[req_id] = None
        if is_cached:
            if len(self._cached) == self._max_cached_requests:
                self.evict_cached_response(next(iter(self._cached)))
            self._cached[req_id] = None

    def add_active_response(self, req_id: Hashable, token_ids: TokenIds) -> None:
        self.add_active_responses([req_id], [token_ids])

    def add_active_responses(self, req_ids: Sequence[Hashable], token_ids: Sequence[TokenIds]) -> None:
        """Append to many requests in one call, which returns at once if the cache is `asynchronous`."""
        for tokens in token_ids:
            _check_array(tokens)
        self._index.extend(req_ids, token_ids)

    def stop_request(self, req_id: Hashable) -> None:
        """End a request. Its response stays cached."""
        self._index.stop(req_id)
        del self._active[req_id]

    def evict_cached_response(self, req_id: Hashable) -> None:
        """Stop sharing a response. If its request is active, that goes on drafting from its own text."""
        if req_id not in self._cached:
            raise ValueError(f"request {req_id!r} is not cached")
        self._index.forget(req_id)
        del self._cached[req_id]

    def speculate(
        self,
        req_id: Hashable,
        context: TokenIds,
        max_spec_tokens: int | None = None,
        max_spec_factor: float = 1.0,
        max_spec_offset: float = 0.0,
        min_token_prob: float = 0.1,
        use_tree_spec: bool = False,
    ) -> SuffixDecodingDraft:
        """Continue `context` with at most `match_len * max_spec_factor + max_spec_offset` tokens.

        `max_spec_tokens` caps that too; None stands for `max_tree_depth`.
        """
        [draft] = self.speculate_batch(
            [req_id], [context], max_spec_tokens, max_spec_factor, max_spec_offset, min_token_prob, use_tree_spec
        )
        return draft

    def speculate_batch(
        self,
        req_ids: Sequence[Hashable],
        contexts: Sequence[TokenIds],
        max_spec_tokens: int | None = None,
        max_spec_factor: float = 1.0,
        max_spec_offset: float = 0.0,
        min_token_prob: float = 0.1,
        use_tree_spec: bool = False,
        *,
        new_token_ids: Sequence[TokenIds] | None = None,
    ) -> list[SuffixDecodingDraft]:
        """`speculate` for many requests in one call.

        `new_token_ids` are appended first. An `asynchronous` cache indexes them after this returns, so passing them
        here instead of to `add_active_responses` hides that work behind the next forward pass.
        """
        for tokens in (*contexts, *(() if new_token_ids is None else new_token_ids)):
            _check_array(tokens)
        max_nodes = self._max_tree_depth if max_spec_tokens is None else max_spec_tokens
        max_nodes = min(max(max_nodes, 0), _suffix.MAX_NODES)
        flat = self._index.draft(
            req_ids,
            new_token_ids,
            max_nodes=max_nodes,
            min_prob=max(min_token_prob, 0.0),
            branch=use_tree_spec,
            contexts=[context[-min(self._max_tree_depth, _suffix.MAX_MATCH) :] for context in contexts],
        )
        drafts = []
        for tree, match_len in zip(flat.trees(), flat.match_lengths.tolist(), strict=True):
            # Nodes come likeliest first, so any prefix is the best tree of its size.
            size = math.floor(max(0.0, min(max_nodes, match_len * max_spec_factor + max_spec_offset + 1e-6)))
            probs = tree.probs[:size]
            drafts.append(
                SuffixDecodingDraft(tree.tokens[:size], tree.parents[:size], probs, sum(probs, 0.0), match_len)
            )
        return drafts

    def flush(self) -> None:
        """Wait for every earlier update, and raise if one failed."""
        self._index.flush()

    def close(self) -> None:
        """Finish the updates and end the worker thread."""
        self._index.close()


def _check_array(tokens: TokenIds) -> None:
    if isinstance(tokens, np.ndarray) and not (
        tokens.ndim == 1 and tokens.dtype == np.int32 and tokens.flags.c_contiguous
    ):
        raise ValueError("an array of tokens must be one-dimensional, contiguous and of type int32")
