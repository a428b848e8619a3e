"""Pages of their own for the layers with a window, so that their memory follows the window and not the text."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from sooner.cache.pages import PAGE_TOKENS, PagePool, pages_for
from sooner.cache.paging import PagedText, Paging

_PASSED = 0
"""Stands in a table for a page that was given back. Nothing reads or writes it."""
_TURN_TOKENS = 32
_RECENT_SPANS = 2


def window_span(window: int, ahead: int) -> int:
    """The most pages that a text holds at once, if a step adds up to `ahead` tokens or guesses."""
    return pages_for(window + ahead) + 2


@dataclass
class _Holding:
    first: int
    """The index of the first page that the text still holds."""
    recent: deque[bytes] = field(default_factory=deque)
    """The digests of unmarked pages that it has passed, and which are still kept."""


class WindowPaging(Paging):
    """A prefix hit needs all pages of the full layers, and the last window's worth of the others.

    So passed pages are kept while they are recent, and for good where a later text is likely to need them: at the ends
    of a prompt and of an answer, and where prompts have diverged before.
    """

    def __init__(self, pool: PagePool, window_pool: PagePool, window: int, ahead: int) -> None:
        super().__init__(pool)
        self.window_pool = self.side_pool = window_pool
        self._window, self._span = window, window_span(window, ahead)
        self._holdings: dict[PagedText, _Holding] = {}

    @property
    def usage(self) -> float:
        return max(super().usage, 1 - self.window_pool.available / self.window_pool.size)

    def lacks(self, text: PagedText, slots: int) -> bool:
        return super().lacks(text, slots) or self._window_end(text, slots) > len(text.window_pages)

    def most_slots(self, text: PagedText) -> int:
        return min(super().most_slots(text), (len(text.window_pages) + self.window_pool.available) * PAGE_TOKENS)

    def grow(self, text: PagedText, slots: int) -> bool:
        end = self._window_end(text, slots)
        if end - len(text.window_pages) > self.window_pool.available or not super().grow(text, slots):
            return False
        return self.window_pool.grow(text.window_pages, end * PAGE_TOKENS)

    def shrink(self, text: PagedText, slots: int) -> None:
        super().shrink(text, slots)
        if holding := self._holdings.get(text):
            self.window_pool.shrink(text.window_pages, max(slots, holding.first * PAGE_TOKENS))
        if not slots:
            text.window_pages.clear()
            self._holdings.pop(text, None)

    def seat(self, text: PagedText, *, reads_cache: bool) -> bool:
        known = self._cached(text) if reads_cache else []
        window_found = [self.window_pool.find(text.digests[index]) for index in range(len(known))]
        count = self._longest_hit(window_found)
        first, total = self._first_needed(count), pages_for(len(text.tokens))
        found = [page for page in window_found[first:count] if page is not None]
        held = min(total - first, self._span)
        if not (self.pool.has_room(known[:count], total) and self.window_pool.has_room(found, held)):
            return False
        text.pages += self.pool.share(known[:count])
        text.window_pages += [*[_PASSED] * first, *self.window_pool.share(found)]
        text.computed, self._holdings[text] = count * PAGE_TOKENS, _Holding(first)
        text.marks |= {count, len(known)}
        text.mark_end(_TURN_TOKENS)
        return self.grow(text, len(text.tokens))

    def side_pages(self, count: int) -> range:
        return range(self._first_needed(count), count)

    def publish(self, text: PagedText, page: int) -> None:
        super().publish(text, page)
        self.window_pool.publish(text.window_pages[page], text.digests[page])

    def slide(self, texts: Sequence[PagedText]) -> None:
        for text in texts:
            holding = self._holdings[text]
            for index in range(holding.first, self._first_needed(text.computed // PAGE_TOKENS)):
                self._give_back(text, index, holding)
                holding.first = index + 1

    def reset(self) -> None:
        super().reset()
        self.window_pool.reset()
        self._holdings.clear()

    def audit(self, texts: Sequence[PagedText]) -> None:
        super().audit(texts)
        assert self._holdings.keys() == set(texts), "a text that has left is still on the books"
        self.window_pool.audit(text.window_pages[self._holdings[text].first :] for text in texts)

    def _give_back(self, text: PagedText, index: int, holding: _Holding) -> None:
        self.window_pool.release(text.window_pages[index])
        text.window_pages[index] = _PASSED
        if not any(self._first_needed(mark) <= index < mark for mark in text.marks):
            holding.recent.append(text.digests[index])
        if len(holding.recent) > _RECENT_SPANS * self._span:
            self.window_pool.forget(holding.recent.popleft())

    def _first_needed(self, pages: int) -> int:
        """By the tokens that follow so many pages."""
        return max(pages * PAGE_TOKENS - self._window + 1, 0) // PAGE_TOKENS

    def _window_end(self, text: PagedText, slots: int) -> int:
        return min(pages_for(slots), self._holdings[text].first + self._span)

    def _longest_hit(self, found: Sequence[int | None]) -> int:
        longest = run_start = 0
        for count, page in enumerate(found, 1):
            if page is None:
                run_start = count
            if run_start <= self._first_needed(count):
                longest = count
        return longest
