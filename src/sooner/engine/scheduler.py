"""Which requests run in the next step, and who gets KV pages. Touches no tensor."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from sooner.cache.pages import PAGE_TOKENS, PagePool, pages_for
from sooner.engine.request import Request

WORTH_WAITING_PAGES = 2


class Chunk(NamedTuple):
    """The next `length` tokens of a request that have no KV yet: part of a prompt, or the newest token."""

    request: Request
    length: int

    @property
    def needs_logits(self) -> bool:
        return self.request.computed + self.length == len(self.request.tokens)

    @property
    def outputs(self) -> int:
        """How many of its last tokens need logits."""
        return self.length if self.request.scores_prompt else int(self.needs_logits)


class Scheduler:
    """First come, first served. Any request fits the pool alone, so the oldest always advances."""

    def __init__(
        self,
        pool: PagePool,
        max_batch: int,
        chunk_size: int,
        on_preempt: Callable[[Request], None],
        shares_prefixes: bool,
    ) -> None:
        self.pool = pool
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._max_batch = max_batch
        self._chunk_size = chunk_size
        self._on_preempt = on_preempt
        self._shares_prefixes = shares_prefixes

    @property
    def coming_batch(self) -> int:
        """How many requests will decode together once the prompts are read."""
        return min(len(self.running) + len(self.waiting), self._max_batch)

    def schedule(self) -> list[Chunk]:
        """Every decoding request's token, and up to `chunk_size` prompt tokens."""
        chunks: list[Chunk] = []
        budget = self._chunk_size
        index = 0
        while index < len(self.running) or (budget and self._admit()):
            request = self.running[index]
            index += 1
            if not self._reserve(request):
                break
            if request.is_decoding:
                chunks.append(Chunk(request, 1))
            elif count := min(len(request.tokens) - request.computed, budget):
                chunks.append(Chunk(request, count))
                budget -= count
        return chunks

    def grant(self, request: Request, nodes: int) -> int:
        """Slots for up to `nodes` guesses, from pages that nobody needs now: guessing never preempts."""
        length, pages = len(request.tokens), request.pages
        if length + nodes > len(pages) * PAGE_TOKENS:
            nodes = min(nodes, (len(pages) + self.pool.available) * PAGE_TOKENS - length)
            self.pool.grow(pages, length + nodes)
        return nodes

    def advance(self, request: Request, computed: int) -> None:
        """Record that the KV of `computed` tokens is in place, and offer the pages that this fills."""
        for page in range(request.computed // PAGE_TOKENS, computed // PAGE_TOKENS if self._shares_prefixes else 0):
            self.pool.publish(request.pages[page], request.digests[page])
        request.computed = computed

    def remove(self, request: Request) -> None:
        if request in self.running:
            self.running.remove(request)
        elif request in self.waiting:
            self.waiting.remove(request)
        self.pool.shrink(request.pages, 0)

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self._max_batch:
            return False
        request = self.waiting[0]
        self._reclaim_spare_pages()
        if request.scores_prompt or not self._shares_prefixes:
            if pages_for(len(request.tokens)) > self.pool.available:
                return False
        elif self._awaits_prefix(request) or not self.pool.adopt_prefix(
            request.pages, request.digests, len(request.tokens)
        ):
            return False
        request.computed = len(request.pages) * PAGE_TOKENS
        if not request.stats.preemptions:
            request.stats.cached_tokens = request.computed
            request.stats.queue_seconds = time.perf_counter() - request.arrival
        self.running.append(self.waiting.popleft())
        return True

    def _awaits_prefix(self, request: Request) -> bool:
        """Whether a running request is about to compute pages that this one could share a step later."""
        for other in self.running:
            page = other.computed // PAGE_TOKENS + WORTH_WAITING_PAGES - 1
            is_in_both = page < min(len(request.tokens) - 1, len(other.tokens)) // PAGE_TOKENS
            if is_in_both and other.digests[page] == request.digests[page]:
                return True
        return False

    def _reserve(self, request: Request) -> bool:
        """Pages for all its tokens, at the cost of the youngest requests. False if it is the youngest itself."""
        length = len(request.tokens)
        if length <= len(request.pages) * PAGE_TOKENS or self.pool.grow(request.pages, length):
            return True
        self._reclaim_spare_pages()
        while not self.pool.grow(request.pages, length):
            victim = self.running.pop()
            self.pool.shrink(victim.pages, 0)
            victim.computed = 0
            victim.stats.preemptions += 1
            self.waiting.appendleft(victim)
            self._on_preempt(victim)
            if victim is request:
                return False
        return True

    def _reclaim_spare_pages(self) -> None:
        """Requests keep the pages granted for guesses from step to step, until someone needs them."""
        for request in self.running:
            self.pool.shrink(request.pages, len(request.tokens))
