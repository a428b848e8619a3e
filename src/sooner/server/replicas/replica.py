"""One replica: an engine and the server's application, in a process of its own."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import AsyncGenerator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from starlette.types import Message, Scope

from sooner.errors import ModelError
from sooner.options import Options
from sooner.server.replicas.metrics import Report
from sooner.server.replicas.reader import Reader
from sooner.server.settings import ServerSettings
from sooner.server.stopping import closes_in_time

logger = logging.getLogger("sooner")

RECORD = "sooner.record"
"""The type of a message that holds an entry for the front's recorder."""

_outbox: ContextVar[asyncio.Queue[Message | None]] = ContextVar("outbox")


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    model: str
    options: Options
    settings: ServerSettings
    count: int
    tenants: int
    shared_memory: int | None
    """The bytes that all replicas divide, if they run on one machine's CPUs."""
    records: bool
    logs_requests: bool

    @property
    def capacity(self) -> int:
        """The replies that a replica takes from one tenant before it refuses."""
        return self.options.max_batch + self.settings.max_queue


class Replica:
    def __init__(self, blueprint: Blueprint, number: int) -> None:
        """Numbers begin at 0. A replacement takes its predecessor's."""
        # The front and Ray's controller import this module too, and need no torch.
        from sooner.loading.assembly import assemble
        from sooner.loading.sharing import Sharing
        from sooner.server.app import Service
        from sooner.weights.room import Allotment

        self._number = number
        allotment = None if blueprint.shared_memory is None else Allotment(blueprint.count, blueprint.shared_memory)
        try:
            assembly = assemble(blueprint.model, _own_options(blueprint.options, number), Sharing(allotment=allotment))
        except MemoryError:
            raise ModelError("memory ran out; lower --replicas or --kv-cache-gb, or use --weights int8") from None
        self._assembly = assembly
        defaults, record = assembly.default_params, _record if blueprint.records else None
        self._service = Service(assembly.engine, defaults, blueprint.settings, record)
        logger.info("replica %d (process %d): %s", number, os.getpid(), assembly.settings)

    @property
    def is_healthy(self) -> bool:
        return self._service.is_healthy

    async def answer(self, scope: Scope, body: bytes, reader: Reader) -> AsyncGenerator[list[Message]]:
        """The application's messages, in batches."""
        outbox: asyncio.Queue[Message | None] = asyncio.Queue()
        unread = [body]

        async def receive() -> Message:
            if unread:
                return {"type": "http.request", "body": unread.pop()}
            await reader.has_left.wait()
            return {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            await reader.make_room(len(message.get("body", b"")))
            outbox.put_nowait(message)

        async def run() -> None:
            _outbox.set(outbox)
            try:
                await self._service.app(scope, receive, send)
            finally:
                outbox.put_nowait(None)

        running = asyncio.ensure_future(run())
        try:
            while True:
                batch = [await outbox.get(), *(outbox.get_nowait() for _ in range(outbox.qsize()))]
                if messages := [message for message in batch if message]:
                    yield messages
                if batch[-1] is None:
                    return
        finally:
            running.cancel()

    def measure(self) -> Report:
        return self._number, list(self._service.registry.collect())

    def close(self) -> None:
        """Saves the draft store, even if the engine is stuck."""
        closes_in_time(self._service.close)
        self._assembly.close()


def log_to(handler: logging.Handler, blueprint: Blueprint) -> None:
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logging.getLogger("sooner.requests").setLevel(logging.INFO if blueprint.logs_requests else logging.WARNING)


def _own_options(options: Options, number: int) -> Options:
    """With one seed, replicas would give unseeded requests the same samples."""
    return replace(options, seed=None if options.seed is None else options.seed ^ number, progress=False)


def _record(entry: dict[str, Any]) -> None:
    _outbox.get().put_nowait({"type": RECORD, "entry": entry})
