"""The responses that a draft store has yet to get, and how they join those that it has."""

import itertools
import threading
from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sooner.drafters.base import Arrays, DraftContext
from sooner.drafters.suffix.index import STATE_TYPES, check_state, partition_of

_TOKEN_BYTES = 4


@dataclass(eq=False, slots=True)
class _Response:
    partition: int
    text: bytes = b""
    """Its tokens so far, as int32."""
    saved: int = 0
    """The length of the start of `text` that the store may have already, and that the whole then replaces."""


class SuffixJournal:
    """A response that is still being written is saved too, and replaced as it grows."""

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._lock = threading.Lock()
        self._running: dict[DraftContext, _Response] = {}
        self._unsaved: OrderedDict[_Response, int] = OrderedDict()
        """Oldest first, each with its count of tokens."""
        self._unsaved_tokens = 0
        self._collected: list[tuple[_Response, bytes]] = []

    def start(self, context: DraftContext) -> None:
        with self._lock:
            self._running[context] = _Response(partition_of(context.params.cache_salt))

    def stop(self, context: DraftContext) -> None:
        with self._lock:
            self._catch_up(context)
            self._running.pop(context, None)

    def preload(self, state: Arrays) -> None:
        """These texts may be given at every start, so they are stored once."""
        spans = itertools.pairwise(state["offsets"].tolist())
        for partition, (begin, end) in zip(state["partitions"].tolist(), spans, strict=True):
            if text := state["tokens"][begin:end].tobytes():
                with self._lock:
                    self._note(_Response(partition, text, len(text)))

    def collect(self) -> bool:
        for context in list(self._running):
            with self._lock:
                self._catch_up(context)
        with self._lock:
            self._collected = [(response, response.text) for response in self._unsaved]
        return bool(self._collected)

    def merge(self, stored: Arrays | None) -> Arrays | None:
        state = _as_state([]) if stored is None else stored
        tokens, offsets, partitions = check_state(state)
        is_kept = ~_find(state, Counter((one.partition, text[: one.saved]) for one, text in self._collected))
        news = _as_state([(response.partition, text) for response, text in self._collected])
        lengths = np.diff(offsets)
        if lengths[~is_kept].sum() == len(news["tokens"]):
            return None
        tokens = np.concatenate([tokens if is_kept.all() else tokens[is_kept.repeat(lengths)], news["tokens"]])
        excess = max(len(tokens) - self._max_tokens, 0)
        ends = np.concatenate([lengths[is_kept], np.diff(news["offsets"])]).cumsum() - excess
        return {
            "tokens": tokens[excess:],
            "offsets": np.append(0, ends[ends > 0]),
            "partitions": np.concatenate([partitions[is_kept], news["partitions"]])[ends > 0],
        }

    def mark_saved(self) -> None:
        collected, self._collected = self._collected, []
        for response, text in collected:
            with self._lock:
                response.saved = len(text)
                if response.text is text:
                    self._unsaved_tokens -= self._unsaved.pop(response, 0)

    def _catch_up(self, context: DraftContext) -> None:
        if (response := self._running.get(context)) is None:
            return
        if new_tokens := context.tokens[context.prompt_length + len(response.text) // _TOKEN_BYTES :]:
            response.text += array("i", new_tokens).tobytes()
            self._note(response)

    def _note(self, response: _Response) -> None:
        count = len(response.text) // _TOKEN_BYTES
        self._unsaved_tokens += count - self._unsaved.pop(response, 0)
        self._unsaved[response] = count
        # While saves fail, only as much is held as the store would keep.
        while self._unsaved_tokens - next(iter(self._unsaved.values())) >= self._max_tokens:
            self._unsaved_tokens -= self._unsaved.popitem(last=False)[1]


def _as_state(responses: Sequence[tuple[int, bytes]]) -> Arrays:
    partitions, texts = zip(*responses, strict=True) if responses else ((), ())
    return {
        "tokens": np.frombuffer(b"".join(texts), STATE_TYPES["tokens"]),
        "offsets": np.cumsum([0, *map(len, texts)], dtype=STATE_TYPES["offsets"]) // _TOKEN_BYTES,
        "partitions": np.array(partitions, STATE_TYPES["partitions"]),
    }


def _find(state: Arrays, wanted: Counter[tuple[int, bytes]]) -> NDArray[Any]:
    """A mask of the newest responses that have these partitions and texts."""
    offsets, missing = state["offsets"], Counter({key: count for key, count in wanted.items() if key[1]})
    is_found = np.zeros(len(offsets) - 1, bool)
    lengths = [len(text) // _TOKEN_BYTES for _, text in missing]
    for row in np.flatnonzero(np.isin(np.diff(offsets), lengths))[::-1]:
        key = (int(state["partitions"][row]), state["tokens"][offsets[row] : offsets[row + 1]].tobytes())
        if key in missing:
            is_found[row] = True
            missing[key] -= 1
            if not missing[key]:
                del missing[key]
            if not missing:
                break
    return is_found
