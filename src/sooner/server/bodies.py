"""Writes a response's JSON a little at a time, so that a large one is never whole in memory and holds up nobody."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from sooner.server.errors import to_json

PART_BYTES = 64 * 2**10
SLICE_SECONDS = 0.001
REST_FACTOR = 4
"""The engine needs the interpreter too. While it has work, writing rests for this many times as long as it ran."""
_BATCH = 16


@dataclass(frozen=True)
class Column:
    """A JSON array whose plain items are made only as they are written."""

    items: Iterable[Any]


def fragments(value: Any) -> Iterator[bytes]:
    """Its JSON. An iterator is an array, whose items may hold columns and iterators, as a dict's values may.

    Bytes are JSON already.
    """
    if isinstance(value, dict):
        yield from object_fragments(value.items())
    elif isinstance(value, Iterator):
        yield from _enclosed(b"[", map(fragments, value), b"]")
    elif isinstance(value, Column):
        items = iter(value.items)
        batches = iter(lambda: list(itertools.islice(items, _BATCH)), [])
        yield from _enclosed(b"[", ([to_json(batch)[1:-1]] for batch in batches), b"]")
    else:
        yield value if isinstance(value, bytes) else to_json(value)


def object_fragments(members: Iterable[tuple[str, Any]]) -> Iterator[bytes]:
    return _enclosed(b"{", (itertools.chain([to_json(key), b":"], fragments(value)) for key, value in members), b"}")


def data_event(event: dict[str, Any]) -> Iterator[bytes]:
    yield b"data: "
    yield from fragments(event)
    yield b"\n\n"


def _enclosed(opening: bytes, items: Iterable[Iterable[bytes]], closing: bytes) -> Iterator[bytes]:
    yield opening
    for place, item in enumerate(items):
        if place:
            yield b","
        yield from item
    yield closing


class Pacer:
    """One for all responses, so that many large ones take no more of the interpreter than one."""

    def __init__(self, is_engine_busy: Callable[[], bool]) -> None:
        self._is_engine_busy = is_engine_busy
        self._turn = asyncio.Lock()

    async def parts(self, source: Iterable[bytes]) -> AsyncIterator[tuple[bytes, bool]]:
        """The fragments joined into parts, each with whether more follow. A small body is one part."""
        part, started = bytearray(), time.thread_time()
        for fragment in source:
            part += fragment
            if (worked := time.thread_time() - started) >= SLICE_SECONDS or len(part) >= PART_BYTES:
                async with self._turn:
                    await asyncio.sleep(REST_FACTOR * worked * self._is_engine_busy())
                if len(part) >= PART_BYTES:
                    yield bytes(part), True
                    part.clear()
                started = time.thread_time()
        yield bytes(part), False
