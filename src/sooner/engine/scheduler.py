"""Which requests run in the next step, and who gets KV pages. Touches no tensor."""

import time
from collections.abc import Callable, Hashable, Set
from typing import NamedTuple

from sooner.cache.disk.store import DiskStore
from sooner.cache.pages import PAGE_TOKENS, pages_for
from sooner.cache.paging import Paging
from sooner.engine.rations import ration
from sooner.engine.request import Request
from sooner.engine.turns import Holding, Queue, giver_for, giver_of_pages, pages_held
from sooner.speculation.step_cost import StepCost

WORTH_WAITING_PAGES = 2
READ_SECONDS, LONE_READ_SECONDS = 0.02, 0.2
"""How long a step may read from disk while other requests wait for it, and while none does."""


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
    """Tenants and calls take turns, and a call is served in order. Any request fits the pool alone."""

    def __init__(
        self,
        paging: Paging,
        max_batch: int,
        chunk_size: int,
        on_preempt: Callable[[Request], None],
        shares_prefixes: bool,
        cost: StepCost,
        disk: DiskStore | None = None,
    ) -> None:
        self.paging = paging
        self.disk = disk
        self.waiting = Queue()
        self.running: list[Request] = []
        self._max_batch = max_batch
        self.chunk_size = chunk_size
        self._on_preempt = on_preempt
        self._shares_prefixes = shares_prefixes
        self._cost = cost
        self._steps = 0
        self._surplus: Set[Request] = set()

    @property
    def coming_batch(self) -> int:
        """How many requests will decode together once the prompts are read."""
        if self._surplus:
            return sum(request.last_step == self._steps for request in self.running)
        return min(len(self.running) + len(self.waiting), self._max_batch)

    def schedule(self, step_seconds: float = 0.0) -> list[Chunk]:
        """A token for the decoding requests, and up to `chunk_size` prompt tokens. The last step took so long."""
        for request in [one for one in self.running if one.regime_room < 0]:
            self._preempt(request)
            request.choose_regime()
        self.paging.slide(self.running)
        for request in [one for one in self.running if self.paging.lacks(one, len(one.tokens))]:
            self._reserve(request)
        self._admit()
        ready = self._read(self.disk, step_seconds) if self.disk else self.running
        rows, surplus = ration(ready, self.chunk_size, self._cost)
        self._surplus = set(surplus)
        self._steps += 1
        for request in rows:
            request.last_step = self._steps
        return [Chunk(request, rows[request]) for request in self.running if request in rows]

    def grant(self, request: Request, nodes: int) -> int:
        """Slots for up to `nodes` guesses, from pages that nobody needs now: guessing never preempts."""
        if request in self._surplus:
            return 0
        length = len(request.tokens)
        if self.paging.lacks(request, length + nodes):
            nodes = min(nodes, self.paging.most_slots(request) - length)
            self.paging.grow(request, length + nodes)
        return nodes

    def advance(self, request: Request, computed: int) -> None:
        """Record that the KV of `computed` tokens is in place, and offer the pages that this fills."""
        for page in range(request.computed // PAGE_TOKENS, computed // PAGE_TOKENS if self._shares_prefixes else 0):
            self.paging.publish(request, page)
        request.computed = computed

    def save(self) -> None:
        """Once a step's pages hold their final bits."""
        if self.disk:
            self.paging.slide(self.running)
            self.disk.save(self.running)

    def reset(self) -> None:
        self.running.clear()
        self.waiting.clear()
        self.paging.reset()
        if self.disk:
            self.disk.reset()

    def remove(self, request: Request) -> None:
        if request in self.running:
            self.running.remove(request)
        else:
            self.waiting.discard(request)
        self._unseat(request)

    def _read(self, disk: DiskStore, step_seconds: float) -> list[Request]:
        """Those that are stored read instead of computing, for about as long as a step. Returns the others."""
        readers = [request for request in self.running if disk.is_reading(request)]
        seconds = LONE_READ_SECONDS if len(readers) == len(self.running) else max(READ_SECONDS, step_seconds)
        for request in readers:
            if not disk.read(request, seconds / len(readers)):
                continue
            if not self.paging.seat(request, reads_cache=True):  # No slot is left beside its snapshot.
                self.remove(request)
                self.waiting.put_back(request)
            elif not request.last_step:
                request.stats.cached_tokens = request.computed
        return [request for request in self.running if not disk.is_reading(request)]

    def _unseat(self, request: Request) -> None:
        self.paging.shrink(request, 0)
        if self.disk:
            self.disk.leave(request)

    def _admit(self) -> None:
        passed: set[Hashable] = set()
        while len(passed) <= self._max_batch and (request := self.waiting.first(self.running, passed)):
            is_full = len(self.running) >= self._max_batch
            giver = self._giver(request, 1, lambda _: 1) if is_full else None
            if is_full and giver is None:
                passed.add(request.call.tenant)
            elif self._is_early(request):
                passed.add(request.call)
            elif not self._seat(request, giver):
                return  # Shorter prompts do not pass it, or it might wait for ever.

    def _giver(self, request: Request, need: int, holding: Holding) -> Request | None:
        return giver_for(request, need, self.running, holding) if request.may_displace else None

    def _is_early(self, request: Request) -> bool:
        """Whether it could not start yet, or would repeat work that is under way."""
        unread = sum(one.unread for one in self.running if one.call is request.call and not one.is_decoding)
        if unread >= self.chunk_size:
            return True
        if request.scores_prompt:
            return any(other.prompt_logprobs is request.prompt_logprobs for other in self.running)
        return self._shares_prefixes and self._awaits_prefix(request)

    def _seat(self, request: Request, giver: Request | None) -> bool:
        """Move it into the batch, in the place of `giver` if there is one. False if no pages can be had."""
        batch = len(self.running)
        self._reclaim_spare_pages()
        if giver:
            self._preempt(giver)
        while not self.paging.seat(request, reads_cache=self._shares_prefixes and not request.scores_prompt):
            if not (giver := self._giver(request, pages_for(len(request.tokens)), pages_held)):
                request.may_displace &= len(self.running) == batch
                return False
            self._preempt(giver)
        if not request.stats.preemptions:
            request.stats.cached_tokens = request.computed
            request.stats.queue_seconds = time.perf_counter() - request.arrival
        request.may_displace = False
        self.waiting.serve(request)
        self.running.append(request)
        if self.disk:
            self.disk.enter(request, reads=not request.scores_prompt)
        return True

    def _awaits_prefix(self, request: Request) -> bool:
        """Whether a running request is about to compute pages that this one could share a step later."""
        for other in self.running:
            page = other.computed // PAGE_TOKENS + WORTH_WAITING_PAGES - 1
            is_in_both = page < min(len(request.tokens) - 1, len(other.tokens)) // PAGE_TOKENS
            if is_in_both and other.digests[page] == request.digests[page]:
                other.mark_parting(request)
                return True
        return False

    def _reserve(self, request: Request) -> None:
        """Pages for all its tokens, at the cost of those who hold the most. That may be itself."""
        while request in self.running and not self.paging.grow(request, len(request.tokens)):
            self._reclaim_spare_pages()
            if not self.paging.grow(request, len(request.tokens)):
                self._preempt(giver_of_pages(self.running))

    def _preempt(self, request: Request) -> None:
        """Its full pages stay in the prefix cache, so unless their room is needed it goes on where it was."""
        self.running.remove(request)
        self._unseat(request)
        request.computed = 0
        request.stats.preemptions += 1
        self.waiting.put_back(request)
        self._on_preempt(request)

    def _reclaim_spare_pages(self) -> None:
        """Requests keep the pages granted for guesses from step to step, until someone needs them."""
        for request in self.running:
            self.paging.shrink(request, len(request.tokens))
