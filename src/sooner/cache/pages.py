"""Who holds which KV page, and which pages can be found again by their text."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

PAGE_TOKENS = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def physical_slots(pages: Sequence[int], slots: Iterable[int]) -> list[int]:
    """A request's slots, numbered across the whole pool."""
    return [pages[slot // PAGE_TOKENS] * PAGE_TOKENS + slot % PAGE_TOKENS for slot in slots]


class PrefixDigests:
    """A name for each full page of a growing text, which covers its salt and all tokens up to the page's end."""

    def __init__(self, tokens: Sequence[int], salt: str | None, *, is_long: bool = False) -> None:
        self._tokens = tokens
        self._hash = hashlib.blake2b(hashlib.blake2b(ascii((salt, is_long)).encode()).digest(), digest_size=32)
        self._digests: list[bytes] = []

    def __getitem__(self, page: int) -> bytes:
        while len(self._digests) <= page:
            start = len(self._digests) * PAGE_TOKENS
            self._hash.update(array("i", self._tokens[start : start + PAGE_TOKENS]))
            self._digests.append(self._hash.digest())
        return self._digests[page]


class PagePool:
    """Page numbers, shared by the target and every drafter that keeps something per token.

    A page is free, held by requests, or idle: held by none, but kept for its text until the room is needed.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.generations = [0] * size
        """How often each page was handed out, by which a drafter knows whether what it wrote there still stands."""
        self.before_reuse: Callable[[int], None] | None = None
        """Is told of each page that is handed out, while it still holds what it did."""
        self.reset()

    def reset(self) -> None:
        """Forget every holder and all text."""
        self._holders = [0] * self.size
        self._free = list(reversed(range(self.size)))  # a stack, so that untouched memory stays untouched
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._pages: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def grow(self, pages: list[int], tokens: int) -> bool:
        """Extend `pages` to hold `tokens` slots; if that cannot be done, leave it alone."""
        missing = pages_for(tokens) - len(pages)
        if missing > self.available:
            return False
        for _ in range(missing):
            if self._free:
                page = self._free.pop()
            else:
                page, _ = self._idle.popitem(last=False)
                del self._pages[self._digests.pop(page)]
            if self.before_reuse:
                self.before_reuse(page)
            self._holders[page] = 1
            self.generations[page] += 1
            pages.append(page)
        return True

    def shrink(self, pages: list[int], tokens: int) -> None:
        """Give back what `tokens` slots do not need. The end of a text goes first, and so is evicted first."""
        while len(pages) > pages_for(tokens):
            self.release(pages.pop())

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page] == 0 and page in self._digests:
            self._idle[page] = None
        elif self._holders[page] == 0:
            self._free.append(page)

    def forget(self, digest: bytes) -> None:
        """Free the page of that text, if it is idle."""
        if (page := self._pages.get(digest, -1)) in self._idle:
            del self._idle[page], self._pages[digest], self._digests[page]
            self._free.append(page)

    def publish(self, page: int, digest: bytes) -> None:
        """Offer a full page to later requests. It must not be written again."""
        if digest not in self._pages:
            self._pages[digest], self._digests[page] = page, digest

    def find(self, digest: bytes) -> int | None:
        return self._pages.get(digest)

    def has_room(self, found: Sequence[int], total: int) -> bool:
        """Whether a text can hold these published pages, and fresh ones up to `total` in all."""
        return total - sum(page not in self._idle for page in found) <= self.available

    def share(self, found: Sequence[int]) -> Sequence[int]:
        for page in found:
            self._holders[page] += 1
            self._idle.pop(page, None)
        return found

    def audit(self, held: Iterable[Sequence[int]]) -> None:
        """Raise AssertionError unless the books agree with the page lists of all requests."""
        holders = [0] * self.size
        for pages in held:
            for page in pages:
                holders[page] += 1
        assert holders == self._holders, "a page's holders are miscounted"
        unheld = [page for page, count in enumerate(holders) if count == 0]
        assert sorted([*self._free, *self._idle]) == unheld, "a page is lost, or both held and free"
        assert self._digests.keys() >= self._idle.keys(), "an idle page has no text"
        assert self._digests.keys().isdisjoint(self._free), "a free page is still published"
        assert all(page in self._digests for page, count in enumerate(holders) if count > 1), "a shared page can change"
