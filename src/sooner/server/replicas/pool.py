"""What the front asks of its replicas, wherever they run."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Protocol

from starlette.types import Message, Scope

from sooner.server.replicas.metrics import Report
from sooner.server.replicas.placement import Ticket
from sooner.server.replicas.reader import Progress

PATIENCE_SECONDS = 15
"""For a replica to take a request, or for all to report their metrics."""
SILENT_SECONDS = 5
"""A replica that has not responded for this long is passed over."""
HEALTH_CHECK_SECONDS = 1


class LostReplicaError(Exception):
    """The replica ended before its answer did."""


class Pool(Protocol):
    """Either method raises TimeoutError when its patience ends."""

    def answer(
        self, scope: Scope, body: bytes, ticket: Ticket, progress: asyncio.Queue[Progress]
    ) -> AsyncGenerator[list[Message]]:
        """The application's messages, in batches, from the ticket's replica, which is told of `progress`."""

    async def measure(self) -> list[Report]: ...
