"""A replica as a Ray actor."""

import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass

from ray import serve
from starlette.types import Message, Scope

from sooner.errors import SoonerError
from sooner.server.replicas.metrics import Report
from sooner.server.replicas.reader import Progress, Reader
from sooner.server.replicas.replica import Blueprint, Replica, log_to


@dataclass(frozen=True)
class Receipt:
    """Names a request that a replica has taken."""

    replica: str
    request: str


class ReplicaActor:
    def __init__(self, blueprint: Blueprint) -> None:
        self._is_open = False
        self._readers: dict[Receipt, Reader] = {}
        handler = logging.StreamHandler()  # Ray relays it to the front.
        handler.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
        log_to(handler, blueprint)
        self._replica = Replica(blueprint, int(serve.get_replica_context().rank.rank))
        self._is_open = True

    async def answer(self, scope: Scope, body: bytes, ticket: object) -> AsyncIterator[Receipt | list[Message]]:
        """A receipt, and then the application's messages in batches."""
        receipt = Receipt(serve.get_replica_context().replica_id.unique_id, secrets.token_hex(8))
        reader = self._readers[receipt] = Reader()
        try:
            yield receipt
            async with aclosing(self._replica.answer(scope, body, reader)) as batches:
                async for batch in batches:
                    yield batch
        finally:
            del self._readers[receipt]

    async def note(self, progress: Progress, receipt: Receipt) -> None:
        if receipt in self._readers:
            self._readers[receipt].note(progress)

    async def measure(self) -> Report:
        return self._replica.measure()

    async def check_health(self) -> None:
        """Ray replaces a replica that keeps failing this."""
        if self._is_open and not self._replica.is_healthy:
            raise SoonerError("the engine has failed")

    async def close(self) -> None:
        """The front calls it, to hear of any failure."""
        self._close()

    def __del__(self) -> None:
        self._close()  # Ray calls this when it retires a replica itself.

    def _close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._replica.close()
