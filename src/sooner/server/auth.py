"""Checks a request's key, size and nesting before anything parses it, and ends it with an error if it fails."""

import asyncio
import hashlib
import hmac
import logging
from collections.abc import Coroutine, Sequence
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sooner.chat.errors import BodyError
from sooner.chat.limits import check_json_shape
from sooner.server.dialects import dialect_of
from sooner.server.errors import ApiError
from sooner.server.settings import MAX_BODY_BYTES, ServerSettings
from sooner.system.failures import log_failure

logger = logging.getLogger("sooner")

OPEN_PATHS = ("/", "/health")
KEY_HEADERS = (b"authorization", b"x-api-key")
_LAST_WORD_SECONDS = 0.5
"""A client that has stopped reading must not hold up the end of the server."""


def guards(settings: ServerSettings) -> list[Middleware]:
    """Outermost first: a browser's preflight request carries no key."""
    gate = Middleware(AuthMiddleware, api_keys=settings.api_keys)
    if not (origins := settings.allowed_origins):
        return [gate]
    methods = ["GET", "POST", "DELETE"]
    return [Middleware(CORSMiddleware, allow_origins=origins, allow_methods=methods, allow_headers=["*"]), gate]


async def unless_hung_up(work: Coroutine[None, None, None], receive: Receive) -> None:
    """Does the work, and cancels it if the client leaves first."""
    hang_up, task = asyncio.ensure_future(_until_disconnect(receive)), asyncio.ensure_future(work)
    try:
        await asyncio.wait([hang_up, task], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            task.result()
    finally:
        hang_up.cancel()
        task.cancel()


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class AuthMiddleware:
    """Sets `scope["tenant"]` to a digest of the caller's key, or to None if the server has no keys.

    In a replica the front's gate has already set it.
    """

    def __init__(self, app: ASGIApp, api_keys: Sequence[str]) -> None:
        self._app = app
        self._digests = [_digest(key.encode()) for key in api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        answer = _Answer(scope, receive, send)

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        try:
            headers = Headers(scope=scope)
            scope.setdefault("tenant", None if scope["path"] in OPEN_PATHS else self._identify(headers))
            unread = [await _read_body(headers, receive)]
            if unread[0]["type"] == "http.request":  # Otherwise the client has left.
                await self._app(scope, replay, answer.send)
        except (ApiError, BodyError) as error:
            await answer.fail(ApiError.of(error))
        except asyncio.CancelledError:  # The drain has ended.
            with suppress(TimeoutError):
                async with asyncio.timeout(_LAST_WORD_SECONDS):
                    await answer.fail(
                        ApiError("the server is stopping; send the request again", 503, code="shutting_down")
                    )
            raise
        except Exception as error:
            log_failure("a request", error)
            await answer.fail(ApiError("the server failed on this request; its log says where", 500))

    def _identify(self, headers: Headers) -> str | None:
        if not self._digests:
            return None
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for key in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            # Digests have one length, and every one is compared, so the time says nothing of any key.
            digest = _digest(key.strip().encode("latin-1"))
            if sum(hmac.compare_digest(digest, known) for known in self._digests):
                return digest
        raise ApiError(
            "the API key is missing or wrong; send Authorization: Bearer KEY, or x-api-key", 401, code="invalid_api_key"
        )


class _Answer:
    """Knows how far a response has come, and so in which form an error can still be sent."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._has_started = self._is_open_stream = False
        self._events_sent = 0

    async def send(self, message: Message) -> None:
        await self._send(message)
        if message["type"] == "http.response.start":
            self._has_started = True
            self._is_open_stream = "text/event-stream" in Headers(raw=message["headers"]).get("content-type", "")
        elif self._is_open_stream and message["type"] == "http.response.body":
            self._events_sent += message.get("body", b"").count(b"\n\n")
            self._is_open_stream = message.get("more_body", False)

    async def fail(self, error: ApiError) -> None:
        dialect = dialect_of(self._scope["path"])
        if not self._has_started:
            await dialect.response(error)(self._scope, self._receive, self._send)
        elif self._is_open_stream:
            await self._send({"type": "http.response.body", "body": dialect.end_stream(error, self._events_sent)})


async def _read_body(headers: Headers, receive: Receive) -> Message:
    parts, size, declared = [], 0, int(headers.get("content-length") or 0)
    while max(size, declared) <= MAX_BODY_BYTES:
        message = await receive()
        if message["type"] != "http.request":
            return message
        parts.append(message.get("body", b""))
        size += len(parts[-1])
        if not message.get("more_body") and size <= MAX_BODY_BYTES:
            body = b"".join(parts)
            if b"\0" in body[:4]:  # Python's parser would take UTF-16 and UTF-32, which the check cannot read.
                raise ApiError("the body is not UTF-8; encode it so")
            check_json_shape(body)
            return {"type": "http.request", "body": body}
    raise ApiError(f"the body is larger than {MAX_BODY_BYTES >> 20} MiB; send less", 413)


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()
