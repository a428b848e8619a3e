"""Chooses a replica for each request: the one that has seen most of its prompt, unless that is too busy."""

import itertools
import json
import threading
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sooner.chat.limits import MAX_CHOICES
from sooner.server.apis.messages_body import without_attribution

BLOCK_CHARACTERS = 64
"""About a page of the KV cache."""
MAX_BLOCKS = 4096
REMEMBERED_PREFIXES = 2**17
LOAD_FACTOR, LOAD_SLACK = 1.25, 2
"""A warm replica is passed over once its load reaches this many times the lightest, plus the slack."""


@dataclass(frozen=True)
class Demand:
    replies: int = 0
    prefixes: Sequence[int] = ()
    """Hashes of ever longer beginnings of the prompt."""

    @classmethod
    def of_generation(cls, body: bytes, tenant: str | None) -> "Demand":
        """A malformed body asks for nothing. The replica says what is wrong with it."""
        try:
            asked = json.loads(body, object_hook=_plain)
            if "messages" in asked or "input" in asked:
                system = [without_attribution(str(text)) for text in _listed(asked.get("system"))[:MAX_BLOCKS]]
                turns = asked.get("messages") or asked["input"]
                turns = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns[:MAX_BLOCKS]
                prompts, parts = 1, [asked.get("tools"), *system, asked.get("instructions"), *turns]
            elif "input_prefix" in asked:
                prompts, parts = 1, [*_listed(asked.get("input_extra"))[:MAX_BLOCKS], asked["input_prefix"]]
            else:
                is_several = isinstance(asked["prompt"], list) and not isinstance(asked["prompt"][0], int)
                parts = asked["prompt"] if is_several else [asked["prompt"]]
                prompts, parts = len(parts), parts[:1]
            replies = min(max(prompts * int(asked.get("n") or 1), 1), MAX_CHOICES)
            return cls(replies, _hash_prefixes(parts, hash((tenant, asked.get("cache_salt")))))
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
            return cls()


def _plain(given: dict[str, Any]) -> Any:
    """Without what clients change from turn to turn: the place of a cache mark, and the blocks that it needs."""
    given.pop("cache_control", None)
    if given.keys() == {"type", "text"}:
        return given["text"]
    if isinstance(content := given.get("content"), list) and len(content) == 1:
        given["content"] = content[0]
    return given


def _listed(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given] if given else []


def _hash_prefixes(parts: Sequence[Any], start: int) -> list[int]:
    """Blocks start afresh in each message, so that a conversation's hashes begin with those of its last turn."""
    texts = (part if isinstance(part, str) else json.dumps(part, sort_keys=True) for part in parts if part)
    blocks = (text[at : at + BLOCK_CHARACTERS] for text in texts for at in range(0, len(text), BLOCK_CHARACTERS))
    return [start := hash((start, block)) for block in itertools.islice(blocks, MAX_BLOCKS)]


class Placement:
    """On a cluster, Ray's router calls it from a thread of its own."""

    def __init__(self, capacity: int) -> None:
        """`capacity` is the number of replies that a replica takes before it refuses."""
        self._capacity = capacity
        self._lock = threading.Lock()
        self._open: dict[Ticket, str | None] = {}
        self._loads: Counter[str] = Counter()
        self._holders: OrderedDict[int, set[str]] = OrderedDict()
        self._turn = 0

    @contextmanager
    def ticket(self, demand: Demand) -> Iterator["Ticket"]:
        """The request counts towards its replica's load until the block ends."""
        ticket = Ticket(self, demand)
        with self._lock:
            self._open[ticket] = None
        try:
            yield ticket
        finally:
            with self._lock:
                self._unload(ticket)
                del self._open[ticket]

    def place(self, ticket: "Ticket", replicas: Sequence[str]) -> str:
        """Placing a ticket again moves it."""
        with self._lock:
            if ticket not in self._open:  # Its client has left.
                return replicas[0]
            self._unload(ticket)
            chosen = self._open[ticket] = self._choose(ticket.demand, replicas)
            self._loads[chosen] += ticket.demand.replies
            self._remember(ticket.demand.prefixes, chosen, set(replicas))
            return chosen

    def _choose(self, demand: Demand, replicas: Sequence[str]) -> str:
        loads = self._loads
        limit = min(LOAD_FACTOR * min(loads[one] for one in replicas) + LOAD_SLACK, self._capacity - demand.replies + 1)
        allowed = {one for one in replicas if loads[one] < limit}
        for prefix in reversed(demand.prefixes):
            if warm := allowed.intersection(self._holders.get(prefix, ())):
                return min(warm, key=loads.__getitem__)
        # Equals take turns, so that a quiet server fills every cache.
        self._turn = (self._turn + bool(demand.replies)) % len(replicas)
        return min([*replicas[self._turn :], *replicas[: self._turn]], key=loads.__getitem__)

    def _unload(self, ticket: "Ticket") -> None:
        if (replica := self._open[ticket]) is not None:
            self._loads[replica] -= ticket.demand.replies
            if not self._loads[replica]:
                del self._loads[replica]

    def _remember(self, prefixes: Sequence[int], replica: str, alive: set[str]) -> None:
        """The ends, for the next turn, and doubling lengths, for prompts that share a beginning."""
        doubling = [prefixes[2**power - 1] for power in range(len(prefixes).bit_length())]
        for prefix in (*doubling, *prefixes[-2:]):  # A text's last block may be cut short.
            self._holders[prefix] = self._holders.pop(prefix, set()) & alive | {replica}
        while len(self._holders) > REMEMBERED_PREFIXES:
            self._holders.popitem(last=False)


@dataclass(frozen=True, eq=False)
class Ticket:
    """Reaches the router among a request's arguments."""

    placement: Placement
    demand: Demand

    def __reduce__(self) -> tuple[Any, ...]:
        """Ray sends every argument on, and a replica has no use for this one."""
        return tuple, ()
