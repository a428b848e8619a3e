"""Decides what goes to disk, and brings a text's stored prefix back into the prefix cache."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from sooner.cache.disk.folder import Folder
from sooner.cache.disk.reader import read_in_order
from sooner.cache.disk.shelf import Shelf, Tables
from sooner.cache.disk.writer import Job, Writer
from sooner.cache.pages import PAGE_TOKENS
from sooner.cache.paging import PagedText, Paging

_FEWEST_READERS, _MOST_READERS = 4, 8
"""Some wait for the disk while others copy and check."""
_LAST_STOPS = 3
"""The next turn may spell the end of an answer otherwise, so windows are kept for so many of its last pages."""


@dataclass
class _Visit:
    """A text while it is seated. The counts are of its first pages."""

    used: int
    loaded: int
    wanted: int
    saved: int = 0
    has_met_damage: bool = False


class DiskStore:
    """Called between steps. A text reads into the pages of its seat, so it takes no more room than if it computed."""

    def __init__(
        self, folder: Folder, identity: str, paging: Paging, pages: Tables, side: Tables, threads: int
    ) -> None:
        self._folder, self._paging = folder, paging
        self._pages = Shelf(paging.pool, pages, identity)
        self._side = Shelf(paging.side_pool or paging.pool, side, identity)
        self._readers = min(max(threads, _FEWEST_READERS), _MOST_READERS)
        self._visits: dict[PagedText, _Visit] = {}
        self._writer = Writer(folder, [self._pages, self._side] if paging.side_pool else [self._pages])

    def enter(self, text: PagedText, *, reads: bool) -> None:
        """It has just been seated."""
        known = start = text.computed // PAGE_TOKENS
        while reads and known < (len(text.tokens) - 1) // PAGE_TOKENS and self._has(self._pages, text, known):
            known += 1
        text.marks.add(known)
        now = time.time_ns() // 1000 * 1000  # File systems keep microseconds.
        self._visits[text] = _Visit(now, start, self._last_stop(text, known))

    def is_reading(self, text: PagedText) -> bool:
        visit = self._visits[text]
        return visit.loaded < visit.wanted

    def read(self, text: PagedText, seconds: float) -> bool:
        """True once all is in the prefix cache. The text has then given up its seat, and must take one again."""
        visit = self._visits[text]
        visit.loaded, has_failed = read_in_order(
            range(visit.loaded, visit.wanted),
            lambda place: self._read(self._pages, text, place, text.pages[place]),
            self._readers,
            seconds,
        )
        if visit.loaded < visit.wanted and not has_failed:
            return False
        visit.wanted, visit.has_met_damage = visit.loaded, has_failed
        for place in range(text.computed // PAGE_TOKENS, visit.loaded):
            self._paging.pool.publish(text.pages[place], text.digests[place])
        self._paging.shrink(text, 0)
        count = self._last_stop(text, visit.loaded)
        while count * PAGE_TOKENS > text.computed and (failed := self._read_side(text, count)) is not None:
            count, visit.has_met_damage = self._last_stop(text, failed), True
        text.computed = 0
        return True

    def save(self, texts: Iterable[PagedText]) -> None:
        for text in texts:
            if self._visits[text].saved < text.computed // PAGE_TOKENS and not self.is_reading(text):
                self._save(text, ())

    def leave(self, text: PagedText) -> None:
        """It has just given back its pages, if it had any."""
        if text in self._visits:
            self._save(text, range(text.computed // PAGE_TOKENS + 1)[-_LAST_STOPS:])
            del self._visits[text]

    def reset(self) -> None:
        self._visits.clear()

    def close(self) -> None:
        self._writer.close()

    def _save(self, text: PagedText, stops: Iterable[int]) -> None:
        """Pages that came from memory or disk count too, so that a prefix is never older than what follows it."""
        visit, count = self._visits[text], text.computed // PAGE_TOKENS
        stops = {*stops, *(mark for mark in text.marks if visit.saved < mark <= count)}
        side = sorted({place for stop in stops for place in self._paging.side_pages(stop)})
        jobs = [
            Job(shelf, page, shelf.entry(text, place), visit.used, visit.has_met_damage)
            for shelf, places in ((self._pages, range(visit.saved, count)), (self._side, side))
            for place in places
            if (page := shelf.pool.find(text.digests[place])) is not None
        ]
        self._writer.add(jobs)
        visit.saved = count

    def _last_stop(self, text: PagedText, count: int) -> int:
        """The most pages, up to `count`, after which the text can go on: its window or snapshot is at hand."""
        while count > text.computed // PAGE_TOKENS:
            places = (place for place in reversed(self._paging.side_pages(count)) if self._lacks(text, place))
            if (absent := next((place for place in places if not self._has(self._side, text, place)), None)) is None:
                break
            count = absent
        return count

    def _lacks(self, text: PagedText, place: int) -> bool:
        return self._side.pool.find(text.digests[place]) is None

    def _read_side(self, text: PagedText, count: int) -> int | None:
        """Returns the first place that failed, if one did."""
        pool = self._side.pool
        found = {place: pool.find(text.digests[place]) for place in self._paging.side_pages(count)}
        held = pool.share([page for page in found.values() if page is not None])
        places = [place for place, page in found.items() if page is None]
        pages: list[int] = []
        pool.grow(pages, len(places) * PAGE_TOKENS)
        end, has_failed = read_in_order(
            range(len(pages)), lambda at: self._read(self._side, text, places[at], pages[at]), self._readers
        )
        for place, page in zip(places[:end], pages, strict=False):
            pool.publish(page, text.digests[place])
        pool.shrink([*held, *pages], 0)
        return places[end] if has_failed else None

    def _has(self, shelf: Shelf, text: PagedText, place: int) -> bool:
        return self._folder.has(shelf.entry(text, place))

    def _read(self, shelf: Shelf, text: PagedText, place: int, page: int) -> bool:
        """On any thread: the digests up to `place` have been worked out."""
        return self._folder.read(shelf.entry(text, place), shelf.parts(page))
