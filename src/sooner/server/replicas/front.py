"""The application that clients reach: it checks keys and sizes, and relays each request to a replica.

Ray's own proxy is not used. It would take in a body of any size, and route without having read the prompt.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import aclosing, contextmanager

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Message, Receive, Scope, Send

from sooner.server.apis.responses_store import response_store
from sooner.server.auth import KEY_HEADERS, guards, unless_hung_up
from sooner.server.errors import ApiError
from sooner.server.recorder import Record
from sooner.server.replicas.metrics import MergedMetrics
from sooner.server.replicas.placement import Demand, Placement
from sooner.server.replicas.pool import LostReplicaError, Pool
from sooner.server.replicas.reader import REPORT_BYTES, Progress
from sooner.server.replicas.replica import RECORD, Blueprint
from sooner.server.settings import ServerSettings

logger = logging.getLogger("sooner")

_GENERATION_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses", "/infill")
_RELAYED = ("type", "http_version", "method", "scheme", "path", "raw_path", "query_string", "server", "tenant")

Mail = asyncio.Queue[Message | Exception]


class Front:
    def __init__(self, replicas: Pool, blueprint: Blueprint, settings: ServerSettings, record: Record | None) -> None:
        self._replicas = replicas
        self._fetches: set[asyncio.Future[None]] = set()
        self._placement = Placement(blueprint.capacity * blueprint.tenants)
        self._most_calls = blueprint.count * blueprint.capacity
        self._calls: Counter[str | None] = Counter()
        self._record = record
        layers = [*guards(settings), *response_store(settings)]
        self.app = Router([Route("/metrics", self._metrics)], default=self._relay, middleware=layers)

    async def _metrics(self, request: Request) -> Response:
        try:
            reports = await self._replicas.measure()
        except TimeoutError:
            raise ApiError("a replica does not respond; try again shortly", 503) from None
        return Response(MergedMetrics(reports).render(), media_type=CONTENT_TYPE_LATEST)

    async def _relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        whole = await receive()  # The gate has gathered it.
        if whole["type"] != "http.request":
            return
        # With mail between them, a slow reader counts towards a replica's load only while its answer is held back.
        mail: Mail = asyncio.Queue()
        progress: asyncio.Queue[Progress] = asyncio.Queue()
        self._fetches.add(fetching := asyncio.ensure_future(self._fetch(scope, whole["body"], mail, progress)))
        fetching.add_done_callback(self._fetches.discard)
        try:
            await unless_hung_up(_deliver(mail, send, progress), receive)
        finally:
            progress.put_nowait(None)

    async def _fetch(self, scope: Scope, body: bytes, mail: Mail, progress: asyncio.Queue[Progress]) -> None:
        """It outlives a client that hangs up, until the replica has let go of the request."""
        try:
            await self._ask(scope, body, mail, progress)
        except TimeoutError:
            mail.put_nowait(ApiError("no replica is available; try again shortly", 503))
        except LostReplicaError as error:
            logger.warning("a request was lost with its replica (%s)", error)
            mail.put_nowait(ApiError("the replica that held this request has stopped; send it again", 503))
        except Exception as error:
            mail.put_nowait(error)
        finally:  # It is read only if the reply has no other end.
            mail.put_nowait(ApiError("the replica failed on this request; the log says where", 500))

    async def _ask(self, scope: Scope, body: bytes, mail: Mail, progress: asyncio.Queue[Progress]) -> None:
        demand = Demand.of_generation(body, scope["tenant"]) if scope["path"] in _GENERATION_PATHS else Demand()
        relayed = {name: scope[name] for name in _RELAYED}
        relayed["headers"] = [pair for pair in scope["headers"] if pair[0] not in KEY_HEADERS]
        with self._admitted(scope["tenant"], demand), self._placement.ticket(demand) as ticket:
            async with aclosing(self._replicas.answer(relayed, body, ticket, progress)) as batches:
                async for batch in batches:
                    for message in batch:
                        if message["type"] != RECORD:
                            mail.put_nowait(message)
                        elif self._record:
                            self._record(message["entry"])
                    if _is_last(batch[-1]):
                        return

    @contextmanager
    def _admitted(self, tenant: str | None, demand: Demand) -> Iterator[None]:
        """No replica has room for more of this tenant's, and on their way they would crowd out the others'."""
        calls = int(demand.replies > 0)
        if self._calls[tenant] + calls > self._most_calls:
            raise ApiError("the server's queue is full; try again shortly", 429, code="queue_full")
        self._calls[tenant] += calls
        try:
            yield
        finally:
            self._calls[tenant] -= calls


async def _deliver(mail: Mail, send: Send, progress: asyncio.Queue[Progress]) -> None:
    sent = reported = 0
    while not isinstance(message := await mail.get(), Exception):
        await send(message)
        if (sent := sent + len(message.get("body", b""))) >= reported + REPORT_BYTES:
            progress.put_nowait(reported := sent)
        if _is_last(message):
            return
    raise message  # The gate tells the client.


def _is_last(message: Message) -> bool:
    return message["type"] == "http.response.body" and not message.get("more_body")
