"""Gives each text the pages that it needs, from the prefix cache where it can."""

import bisect
import sys
from collections.abc import Sequence
from typing import NamedTuple

from sooner.cache.pages import PAGE_TOKENS, PagePool, PrefixDigests, pages_for


class StateUse(NamedTuple):
    """What one pass does with a text's state."""

    slot: int
    committed: int = 0
    """How many of its first tokens are text, and advance the state. Guesses only read it."""
    snapshots: Sequence[tuple[int, int]] = ()
    """After how many of those the state is copied, and into which slot."""
    source: int = -1
    """A snapshot to start from."""
    trail: Sequence[int] = ()
    """For each guess, the row that keeps its inputs. The model fills this in."""


class PagedText:
    """A growing text, and where its keys and values lie."""

    def __init__(self, tokens: list[int], salt: str | None = None, short_length: int = sys.maxsize) -> None:
        self.tokens = tokens
        self.pages: list[int] = []
        self.window_pages: list[int] = []
        """Those of the layers with a window, if they have their own."""
        self.computed = 0
        """Tokens whose keys and values are in the pages."""
        self.marks: set[int] = set()
        """Page counts after which another text is likely to go its own way. Windows and states are kept there."""
        self._salt, self._short_length = salt, short_length
        self.choose_regime()

    @property
    def regime_room(self) -> int:
        """How many more tokens it can get before its keys no longer hold. Below 0, they do not."""
        return sys.maxsize if self.is_long else self._short_length - len(self.tokens)

    def mark_end(self, slack: int) -> None:
        """The next turn of a conversation may differ from this prompt in up to `slack` of its last tokens."""
        length = len(self.tokens)
        self.marks.update(range((length - slack) // PAGE_TOKENS, (length - 1) // PAGE_TOKENS + 1))

    def mark_parting(self, other: "PagedText") -> None:
        pages = range((min(len(self.tokens), len(other.tokens) - 1)) // PAGE_TOKENS)
        self.marks.add(bisect.bisect(pages, False, key=lambda page: self.digests[page] != other.digests[page]))

    def choose_regime(self) -> None:
        """A long text has other keys than a short one from its first token on, so the two share no page."""
        self.is_long = len(self.tokens) > self._short_length
        self.digests = PrefixDigests(self.tokens, self._salt, is_long=self.is_long)


class Paging:
    """For models whose layers all keep the whole text."""

    most_guesses = sys.maxsize
    """In one step, over all texts."""
    side_pool: PagePool | None = None
    """Of what a prefix hit needs beside its pages: windows or snapshots."""

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool

    @property
    def usage(self) -> float:
        """The share of the pages that texts hold."""
        return 1 - self.pool.available / self.pool.size

    def lacks(self, text: PagedText, slots: int) -> bool:
        return slots > len(text.pages) * PAGE_TOKENS

    def most_slots(self, text: PagedText) -> int:
        """That it can get from pages that nobody holds."""
        return (len(text.pages) + self.pool.available) * PAGE_TOKENS

    def grow(self, text: PagedText, slots: int) -> bool:
        """If that cannot be done, the text is left alone."""
        return self.pool.grow(text.pages, slots)

    def shrink(self, text: PagedText, slots: int) -> None:
        self.pool.shrink(text.pages, slots)

    def seat(self, text: PagedText, *, reads_cache: bool) -> bool:
        """Give a text without pages all that it needs, and set what is computed. Takes none unless there is room."""
        found = self._cached(text) if reads_cache else []
        if not self.pool.has_room(found, pages_for(len(text.tokens))):
            return False
        text.pages += self.pool.share(found)
        text.computed = len(found) * PAGE_TOKENS
        return self.grow(text, len(text.tokens))

    def side_pages(self, count: int) -> range:
        """The pages under whose digests a hit of `count` pages needs something in the `side_pool`."""
        return range(0)

    def use_state(self, text: PagedText, start: int, end: int) -> StateUse | None:
        """For a recurrent model to work through these tokens."""
        return None

    def publish(self, text: PagedText, page: int) -> None:
        self.pool.publish(text.pages[page], text.digests[page])

    def slide(self, texts: Sequence[PagedText]) -> None:
        """Between steps, take back what no token will read again."""

    def reset(self) -> None:
        self.pool.reset()

    def audit(self, texts: Sequence[PagedText]) -> None:
        self.pool.audit(text.pages for text in texts)

    def _cached(self, text: PagedText) -> list[int]:
        """The published pages that begin the text, short of its last token."""
        found: list[int] = []
        for index in range((len(text.tokens) - 1) // PAGE_TOKENS):
            if (page := self.pool.find(text.digests[index])) is None:
                break
            found.append(page)
        return found
