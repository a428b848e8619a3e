"""How much of each request a drafter has worked into the KV that it keeps beside the target's."""

from collections.abc import Iterator

from sooner.cache.pages import PAGE_TOKENS, PagePool
from sooner.drafters.base import DraftContext

INLINE_TOKENS = 16
"""A backlog up to this rides along in the first drafting pass."""
CATCH_UP_CHUNK = 224


class Progress:
    """Pages have the target's numbers, so one that was filled for a request serves all that share it."""

    def __init__(self, pool: PagePool, *, shares_pages: bool = True) -> None:
        self._generations = pool.generations
        self._filled_in = [0] * pool.size  # the generation in which the drafter filled each page
        self._shares_pages = shares_pages
        self._computed: dict[DraftContext, int] = {}

    def first_missing(self, context: DraftContext) -> int:
        """The last token is always missing, for its logits."""
        computed, last = self._computed.get(context, 0), len(context.tokens) - 1
        for index in range(computed // PAGE_TOKENS, last // PAGE_TOKENS if self._shares_pages else 0):
            page = context.pages[index]
            if self._filled_in[page] != self._generations[page]:
                break
            computed = self._computed[context] = (index + 1) * PAGE_TOKENS
        return min(computed, last)

    def backlog(self, context: DraftContext) -> int:
        missing = len(context.tokens) - self.first_missing(context)
        return missing if missing > INLINE_TOKENS else 0

    def chunks(self, context: DraftContext) -> Iterator[tuple[int, int]]:
        """The ranges to work through, up to the last token. Each counts as done when the next is asked for."""
        while (start := self.first_missing(context)) < len(context.tokens) - 1:
            end = min(start + CATCH_UP_CHUNK, len(context.tokens) - 1)
            yield start, end
            self.advance(context, end)

    def advance(self, context: DraftContext, computed: int) -> None:
        for page in context.pages[self._computed.get(context, 0) // PAGE_TOKENS : computed // PAGE_TOKENS]:
            self._filled_in[page] = self._generations[page]
        self._computed[context] = computed

    def forget(self, context: DraftContext) -> None:
        self._computed.pop(context, None)
