"""Starts the replicas, replaces those that end, and hands them the front's requests."""

import asyncio
import itertools
import logging
import threading
import time
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager, suppress

from starlette.types import Message, Scope

from sooner.errors import SoonerError
from sooner.parallel.children import describe_end
from sooner.server.replicas.local.messages import Answer, Measure, Note
from sooner.server.replicas.local.process import ReplicaProcess
from sooner.server.replicas.metrics import Report
from sooner.server.replicas.placement import Ticket
from sooner.server.replicas.pool import PATIENCE_SECONDS, LostReplicaError
from sooner.server.replicas.reader import Progress
from sooner.server.replicas.replica import Blueprint
from sooner.system.signals import postponed

logger = logging.getLogger("sooner")

RETRY_SECONDS = 10
"""After a replacement that could not load."""
_POLL_SECONDS = 0.1


class LocalPool:
    def __init__(self, blueprint: Blueprint, variables: Sequence[Mapping[str, str]]) -> None:
        """There is a replica for each set of environment variables."""
        self._blueprint, self._variables = blueprint, variables
        self._replicas: list[ReplicaProcess] = []
        self._calls = itertools.count()
        self._is_closing = threading.Event()
        self._supervisor = threading.Thread(target=self._supervise, name="sooner-supervisor", daemon=True)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Begins once every replica has loaded."""
        try:
            for number in range(len(self._variables)):
                self._replicas.append(self._start(number))
            self._await_loading()
            self._supervisor.start()
            yield
        finally:
            with postponed():  # A second Ctrl-C must not cost the draft stores.
                self._close()

    async def answer(
        self, scope: Scope, body: bytes, ticket: Ticket, progress: asyncio.Queue[Progress]
    ) -> AsyncGenerator[list[Message]]:
        async with asyncio.timeout(PATIENCE_SECONDS):
            while not (ready := {replica.name: replica for replica in self._replicas if replica.is_ready}):
                await asyncio.sleep(_POLL_SECONDS)
        replica, call = ready[ticket.placement.place(ticket, list(ready))], next(self._calls)

        async def pass_on() -> None:
            while True:
                replica.send(Note(call, await progress.get()))

        watching = asyncio.ensure_future(pass_on())
        try:
            async with aclosing(replica.results(call, Answer(call, scope, body))) as batches:
                async for batch in batches:
                    yield batch
        finally:
            watching.cancel()

    async def measure(self) -> list[Report]:
        reports: list[Report] = []

        async def ask(replica: ReplicaProcess, call: int) -> None:
            with suppress(LostReplicaError):
                reports.extend([report async for report in replica.results(call, Measure(call))])

        async with asyncio.timeout(PATIENCE_SECONDS):
            await asyncio.gather(*(ask(one, next(self._calls)) for one in self._replicas if one.is_ready))
        return reports

    def _start(self, number: int) -> ReplicaProcess:
        try:
            return ReplicaProcess(self._blueprint, number, self._variables[number])
        except OSError as error:
            raise SoonerError(f"cannot start replica {number} ({error.strerror}); lower --replicas") from None

    def _await_loading(self) -> None:
        while not all(replica.has_loaded for replica in self._replicas):
            for number, replica in enumerate(self._replicas):
                if replica.ending and not replica.has_loaded:
                    raise replica.error or SoonerError(f"replica {number} {replica.ending}; try without --replicas")
            time.sleep(_POLL_SECONDS)

    def _supervise(self) -> None:
        due: dict[int, float] = {}
        while not self._is_closing.wait(_POLL_SECONDS):
            for number, replica in enumerate(self._replicas):
                if replica.ending and number not in due:
                    cause = f"failed ({replica.error})" if replica.error else replica.ending
                    logger.warning("replica %d %s; another takes its place", number, cause)
                    due[number] = time.monotonic() + (0 if replica.has_loaded else RETRY_SECONDS)
                if number in due and time.monotonic() >= due[number]:
                    try:
                        self._replicas[number] = self._start(number)
                        del due[number]
                    except SoonerError as error:
                        logger.warning("%s", error)
                        due[number] += RETRY_SECONDS

    def _close(self) -> None:
        self._is_closing.set()
        if self._supervisor.is_alive():
            self._supervisor.join()
        for replica in self._replicas:
            replica.close()
        for replica in self._replicas:
            replica.wait()
        for number, replica in enumerate(self._replicas):
            if replica.has_loaded and replica.error:
                raise replica.error
            if replica.has_loaded and replica.ending != describe_end(0):
                logger.warning("replica %d %s", number, replica.ending)
