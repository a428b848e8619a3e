"""Who is next for a place in the batch or for KV pages, and who gives them up: tenants first, then their calls."""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Set
from operator import attrgetter
from typing import TypeVar

from sooner.engine.call import Call
from sooner.engine.request import Request

Party = TypeVar("Party")
Holding = Callable[[Request], int]

tenant_of: Callable[[Request], Hashable] = attrgetter("call.tenant")
call_of: Callable[[Request], Call] = attrgetter("call")


class Queue:
    """The requests that wait. Those of one call keep their order."""

    def __init__(self) -> None:
        self._tenants: OrderedDict[Hashable, OrderedDict[Call, deque[Request]]] = OrderedDict()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Request]:
        return (request for calls in self._tenants.values() for line in calls.values() for request in line)

    def append(self, request: Request) -> None:
        self._line(request.call).append(request)
        self._length += 1

    def put_back(self, request: Request) -> None:
        self._line(request.call).appendleft(request)
        self._tenants[request.call.tenant].move_to_end(request.call, last=False)
        self._length += 1

    def discard(self, request: Request) -> None:
        call = request.call
        if (calls := self._tenants.get(call.tenant)) and request in calls.get(call, ()):
            calls[call].remove(request)
            self._length -= 1
            if not calls[call]:
                del calls[call]
            if not calls:
                del self._tenants[call.tenant]

    def serve(self, request: Request) -> None:
        """Its tenant and its call have had their turn."""
        self._tenants.move_to_end(request.call.tenant)
        self._tenants[request.call.tenant].move_to_end(request.call)
        self.discard(request)

    def clear(self) -> None:
        self._tenants.clear()
        self._length = 0

    def first(self, running: Sequence[Request], passed: Set[Hashable]) -> Request | None:
        """From the tenant, and then the call, that has the fewest running. Those in `passed` are left out."""
        tenants = [tenant for tenant in self._tenants if tenant not in passed]
        if not tenants:
            return None
        by_tenant, by_call = Counter(map(tenant_of, running)), Counter(map(call_of, running))
        for tenant in sorted(tenants, key=by_tenant.__getitem__):
            calls = self._tenants[tenant]
            idle = next((call for call in calls if call not in passed and call not in by_call), None)
            if call := idle or min((one for one in calls if one not in passed), key=by_call.__getitem__, default=None):
                return calls[call][0]
        return None

    def _line(self, call: Call) -> deque[Request]:
        return self._tenants.setdefault(call.tenant, OrderedDict()).setdefault(call, deque())


def grouped(requests: Iterable[Request], party_of: Callable[[Request], Party]) -> dict[Party, list[Request]]:
    groups: dict[Party, list[Request]] = {}
    for request in requests:
        groups.setdefault(party_of(request), []).append(request)
    return groups


def pages_held(request: Request) -> int:
    return len(request.pages)


def giver_for(newcomer: Request, need: int, running: Sequence[Request], holding: Holding) -> Request | None:
    """A request of a tenant, or else a call, that holds more than the newcomer's would. Never a party's only one."""
    for party_of in (tenant_of, call_of):
        parties = grouped(running, party_of)
        running = parties.pop(party_of(newcomer), [])
        largest = _largest([party for party in parties.values() if len(party) > 1], holding)
        if _held(largest, holding) > _held(running, holding) + need:
            return _giver_within(largest, holding)
    return None


def giver_of_pages(running: Sequence[Request]) -> Request:
    """When the pool is dry. The oldest request is spared, so that one always advances."""
    tenants = [[one for one in tenant if one is not running[0]] for tenant in grouped(running, tenant_of).values()]
    return _giver_within(_largest(tenants, pages_held) or running, pages_held)


def _giver_within(tenant: Sequence[Request], holding: Holding) -> Request:
    """The youngest of its largest call. Among calls of one request each, simply the youngest, which loses least."""
    largest = _largest(grouped(tenant, call_of).values(), holding)
    return (largest if len(largest) > 1 else tenant)[-1]


def _largest(parties: Iterable[list[Request]], holding: Holding) -> list[Request]:
    return max(parties, key=lambda party: _held(party, holding), default=[])


def _held(party: Sequence[Request], holding: Holding) -> int:
    return sum(map(holding, party))
