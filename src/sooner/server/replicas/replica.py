"""One replica: an engine and the server's application, inside a Ray actor."""

from __future__ import annotations

import asyncio
import logging
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import ExitStack, closing
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from prometheus_client import Metric
from ray import serve
from starlette.types import Message, Scope

from sooner.errors import ModelError, SoonerError
from sooner.options import Options
from sooner.sampling.params import SamplingParams
from sooner.server.settings import ServerSettings

logger = logging.getLogger("sooner")

RECORD = "sooner.record"
"""The type of a message that holds an entry for the front's recorder."""

_outbox: ContextVar[asyncio.Queue[Message | None]] = ContextVar("outbox")


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    model: str
    options: Options
    settings: ServerSettings
    engines_sharing_memory: int
    records: bool
    logs_requests: bool

    @property
    def capacity(self) -> int:
        """The replies that a replica takes before it refuses."""
        return self.options.max_batch + self.settings.max_queue


@dataclass(frozen=True)
class Receipt:
    """Names a request that a replica has taken."""

    replica: str
    request: str


class Replica:
    def __init__(self, blueprint: Blueprint) -> None:
        self._resources = ExitStack()
        self._is_closed = False
        self._inboxes: dict[Receipt, asyncio.Queue[Message]] = {}
        # The front and Ray's controller import this module too, and need no torch.
        from sooner.loading.assembly import assemble
        from sooner.loading.sharing import Sharing
        from sooner.server.app import Service

        _log_to_stderr(logs_requests=blueprint.logs_requests)
        sharing = Sharing(engines=blueprint.engines_sharing_memory)
        try:
            assembly = assemble(blueprint.model, _own_options(blueprint.options, _number()), sharing)
        except MemoryError:
            raise ModelError("memory ran out; lower --replicas or --kv-cache-gb, or use --weights int8") from None
        self._resources.enter_context(closing(assembly))
        defaults, record = SamplingParams(**assembly.sampling_defaults), _record if blueprint.records else None
        self._service = Service(assembly.engine, defaults, blueprint.settings, record)
        self._resources.enter_context(closing(self._service))
        logger.info("replica %d: %s", _number(), assembly.settings)

    async def answer(self, scope: Scope, body: bytes, ticket: object) -> AsyncIterator[Receipt | list[Message]]:
        """A receipt, and then the application's messages in batches."""
        receipt = Receipt(serve.get_replica_context().replica_id.unique_id, secrets.token_hex(8))
        outbox: asyncio.Queue[Message | None] = asyncio.Queue()
        inbox = self._inboxes[receipt] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})

        async def run() -> None:
            _outbox.set(outbox)
            try:
                await self._service.app(scope, inbox.get, outbox.put)
            finally:
                outbox.put_nowait(None)

        running = asyncio.ensure_future(run())
        try:
            yield receipt
            while True:
                batch = [await outbox.get(), *(outbox.get_nowait() for _ in range(outbox.qsize()))]
                if messages := [message for message in batch if message]:
                    yield messages
                if batch[-1] is None:
                    return
        finally:
            del self._inboxes[receipt]
            running.cancel()

    async def hang_up(self, receipt: Receipt) -> None:
        if receipt in self._inboxes:
            self._inboxes[receipt].put_nowait({"type": "http.disconnect"})

    async def measure(self) -> tuple[int, list[Metric]]:
        return _number(), list(self._service.registry.collect())

    async def check_health(self) -> None:
        """Ray replaces a replica that keeps failing this."""
        if not self._is_closed and not self._service.is_healthy:
            raise SoonerError("the engine has failed")

    async def close(self) -> None:
        """Saves the draft store. The front calls it, to hear of any failure."""
        self._is_closed = True
        self._resources.close()

    def __del__(self) -> None:
        self._resources.close()  # Ray calls this when it retires a replica itself.


def _number() -> int:
    """From 0. A replacement takes its predecessor's."""
    return int(serve.get_replica_context().rank.rank)


def _own_options(options: Options, number: int) -> Options:
    """With one seed, replicas would give unseeded requests the same samples; with one store, the last to save wins."""
    return replace(
        options,
        seed=None if options.seed is None else options.seed ^ number,
        draft_store=None if options.draft_store is None else os.path.join(options.draft_store, f"replica-{number}"),
        progress=False,
    )


def _record(entry: dict[str, Any]) -> None:
    _outbox.get().put_nowait({"type": RECORD, "entry": entry})


def _log_to_stderr(*, logs_requests: bool) -> None:
    """Ray relays it to the front."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logging.getLogger("sooner.requests").setLevel(logging.INFO if logs_requests else logging.WARNING)
