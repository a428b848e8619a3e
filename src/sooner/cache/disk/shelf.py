"""A pool's pages as bytes, and the entries that they are stored under."""

import hashlib

import numpy as np

from sooner.cache.disk.entries import FORMAT, KEY_BYTES, Bytes, Entry
from sooner.cache.pages import PagePool
from sooner.cache.paging import PagedText

Tables = dict[str, Bytes]
"""By what they hold. Each has a row for each page."""


class Shelf:
    def __init__(self, pool: PagePool, tables: Tables, identity: str) -> None:
        """`identity` names all that the bits depend on, beside the text and its salt."""
        self.pool = pool
        self.page_bytes = sum(table.shape[1] for table in tables.values())
        self._tables = list(tables.values())
        layout = [(name, table.shape[1]) for name, table in tables.items()]
        self._key = hashlib.blake2b(ascii((FORMAT, identity, layout)).encode()).digest()

    def entry(self, text: PagedText, place: int) -> Entry:
        return Entry(hashlib.blake2b(self._key + text.digests[place], digest_size=KEY_BYTES).digest(), place)

    def parts(self, page: int) -> list[Bytes]:
        return [table[page] for table in self._tables]

    def copy(self, page: int, room: Bytes) -> Bytes:
        if self._tables:  # A model may have windows in all its layers.
            np.concatenate(self.parts(page), out=room[: self.page_bytes])
        return room[: self.page_bytes]
