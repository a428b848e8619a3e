"""Hands the front's requests to the actors."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress

from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.types import Message, Scope

from sooner.server.errors import ApiError
from sooner.server.replicas.cluster.actor import Receipt
from sooner.server.replicas.metrics import Report
from sooner.server.replicas.placement import Ticket
from sooner.server.replicas.pool import PATIENCE_SECONDS, LostReplicaError
from sooner.server.replicas.reader import Progress


class ClusterPool:
    def __init__(self, replicas: DeploymentHandle) -> None:
        self._replicas = replicas
        self._answer = replicas.options(method_name="answer", stream=True)
        self._note = replicas.options(method_name="note")

    async def answer(
        self, scope: Scope, body: bytes, ticket: Ticket, progress: asyncio.Queue[Progress]
    ) -> AsyncGenerator[list[Message]]:
        try:
            batches = self._answer.remote(scope, body, ticket=ticket)
            try:
                async with asyncio.timeout(PATIENCE_SECONDS):
                    receipt = await anext(batches)
            except TimeoutError:
                batches.cancel()
                raise
            watching = asyncio.ensure_future(self._pass_on(progress, receipt))
            try:
                async for batch in batches:
                    yield batch
            finally:
                watching.cancel()
        except BackPressureError:
            raise ApiError("the server's queue is full; try again shortly", 429, code="queue_full") from None
        except TimeoutError:  # Some of Ray's errors are of both kinds.
            raise
        except (RayError, RayServeException) as error:
            raise LostReplicaError(type(error).__name__) from None

    async def measure(self) -> list[Report]:
        try:
            asked = self._replicas.broadcast("measure")
            reports = await asked.results_async(timeout_s=PATIENCE_SECONDS, return_exceptions=True)
        except RayServeException:  # There are no replicas.
            return []
        return [report for report in reports if not isinstance(report, BaseException)]

    async def _pass_on(self, progress: asyncio.Queue[Progress], receipt: Receipt) -> None:
        """Ray's own cancellation is sometimes lost, which would leave the request running."""
        while True:
            with suppress(RayError, RayServeException):
                await self._note.remote(await progress.get(), receipt=receipt)
