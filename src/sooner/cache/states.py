"""Who holds which slot for the states of recurrent layers, and which snapshots can be found again by their text."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sooner.cache.pages import PAGE_TOKENS, PagePool, pages_for
from sooner.cache.paging import PagedText, Paging, StateUse

FEWEST_SLOTS = 2
"""A text needs one of its own beside the snapshot that it starts from."""
_TURN_TOKENS = 8
"""Enough for what templates put before an answer. Each further page would cost a snapshot."""


@dataclass
class _Holding:
    slot: int
    source: int = -1
    has_started: bool = False
    taken: list[tuple[int, int]] = field(default_factory=list)
    """The page count and the slot of each snapshot that this step writes."""
    latest: int = 0
    """The page count of its last snapshot."""


class StateSlots:
    """A state cannot be cut back, so a text can go on only from a snapshot of it. Those lie at the ends of pages.

    A text keeps one at each of its marks, and one at its last full page: that serves after a preemption, and at last
    for the conversation's next turn. Snapshots use only slots that no text needs.
    """

    def __init__(self, size: int) -> None:
        self.pool = PagePool(size)
        self._holdings: dict[PagedText, _Holding] = {}

    def __contains__(self, text: PagedText) -> bool:
        return text in self._holdings

    def longest(self, text: PagedText, pages: int) -> int:
        """The most of these first pages after which there is a snapshot."""
        return next((count for count in range(pages, 0, -1) if self._find(text, count) is not None), 0)

    def seat(self, text: PagedText, start: int, known: int) -> bool:
        """It starts after `start` pages. `known` pages of it have been seen before."""
        found = [slot for slot in [self._find(text, start) if start else None] if slot is not None]
        if not self.pool.has_room(found, len(found) + 1):
            return False
        self.pool.share(found)
        self._holdings[text] = _Holding(self._take(), found[0] if found else -1)
        text.marks.add(known)
        text.mark_end(_TURN_TOKENS)
        return True

    def use(self, text: PagedText, start: int, end: int) -> StateUse:
        holding, last, snapshots = self._holdings[text], end // PAGE_TOKENS, []
        for count in range(start // PAGE_TOKENS + 1, last + 1):
            if (count == last or count in text.marks) and self.pool.available and self._find(text, count) is None:
                holding.taken.append((count, slot := self._take()))
                snapshots.append((count * PAGE_TOKENS - start, slot))
        source, holding.has_started = -1 if holding.has_started else holding.source, True
        return StateUse(holding.slot, end - start, snapshots, source)

    def settle(self, text: PagedText) -> None:
        """Once the model has done what `use` asked for, its snapshots are offered to others."""
        holding = self._holdings[text]
        if holding.has_started and holding.source >= 0:
            self.pool.release(holding.source)
            holding.source = -1
        for count, slot in holding.taken:
            self.pool.publish(slot, text.digests[count - 1])
            self.pool.release(slot)
            if holding.latest and holding.latest not in text.marks:
                self.pool.forget(text.digests[holding.latest - 1])
            holding.latest = count
        holding.taken.clear()

    def leave(self, text: PagedText) -> None:
        if holding := self._holdings.get(text):
            holding.has_started = True
            self.settle(text)
            self.pool.release(self._holdings.pop(text).slot)

    def reset(self) -> None:
        self.pool.reset()
        self._holdings.clear()

    def audit(self, texts: Sequence[PagedText]) -> None:
        assert self._holdings.keys() == set(texts), "a text that has left is still on the books"
        self.pool.audit(
            [one.slot, *[one.source] * (one.source >= 0), *(slot for _, slot in one.taken)]
            for one in self._holdings.values()
        )

    def _find(self, text: PagedText, pages: int) -> int | None:
        return self.pool.find(text.digests[pages - 1])

    def _take(self) -> int:
        taken: list[int] = []
        self.pool.grow(taken, 1)
        return taken[0]


class StatePaging(Paging):
    """For models with recurrent layers beside their attention. A prefix hit needs both the pages and a snapshot."""

    def __init__(self, pool: PagePool, slots: int) -> None:
        super().__init__(pool)
        self.states = StateSlots(slots)
        self.side_pool = self.states.pool

    @property
    def usage(self) -> float:
        return max(super().usage, 1 - self.states.pool.available / self.states.pool.size)

    def shrink(self, text: PagedText, slots: int) -> None:
        super().shrink(text, slots)
        if not slots:
            self.states.leave(text)

    def seat(self, text: PagedText, *, reads_cache: bool) -> bool:
        known = self._cached(text) if reads_cache else []
        found = known[: self.states.longest(text, len(known))]
        if not self.pool.has_room(found, pages_for(len(text.tokens))) or not self.states.seat(
            text, len(found), len(known)
        ):
            return False
        text.pages += self.pool.share(found)
        text.computed = len(found) * PAGE_TOKENS
        return self.grow(text, len(text.tokens))

    def side_pages(self, count: int) -> range:
        return range(count)[-1:]

    def use_state(self, text: PagedText, start: int, end: int) -> StateUse:
        return self.states.use(text, start, end)

    def slide(self, texts: Sequence[PagedText]) -> None:
        for text in texts:
            self.states.settle(text)

    def reset(self) -> None:
        super().reset()
        self.states.reset()

    def audit(self, texts: Sequence[PagedText]) -> None:
        super().audit(texts)
        self.states.audit(texts)
