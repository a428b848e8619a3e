"""Sees every answer on its way out: logs the errors, and gives the API's shape to those that a library wrote.

An error's message may quote the request, so the log has only words of the server's own.
"""

import ipaddress
import json
import logging
import re
from contextlib import suppress
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sooner.server.dialects import ERROR_EVENT, dialect_of
from sooner.server.errors import ApiError

logger = logging.getLogger("sooner.requests")

_PATH_WORDS = frozenset(
    (
        *("", "v1", "chat", "completions", "models", "tokenize", "detokenize", "health", "metrics", "openapi.json"),
        *("responses", "input_tokens", "messages", "count_tokens", "infill"),
        # Of other servers, so that the log shows what a client was looking for.
        *("compact", "input_items", "embeddings", "moderations", "audio", "images", "files", "batches"),
        *("api", "generate", "tags", "show", "version", "completion", "props", "rerank", "score", "docs"),
    )
)
_MOST_PATH_WORDS = 6
_IDENTIFIER = re.compile(r"[a-z_]{1,40}")


class RefusalLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start: Message = {}
        body = b""

        async def watch(message: Message) -> None:
            nonlocal start, body
            if message["type"] == "http.response.start":
                start = message
            if start["status"] < 400:
                if message is not start and not message.get("more_body"):
                    _notice_error_event(scope, message.get("body", b""))
                await send(message)
            elif message is not start:
                body += message.get("body", b"")
                if not message.get("more_body"):
                    await _refuse(scope, start, body, send)

        await self._app(scope, receive, watch)


def log_refusal(request: str, status: int, details: str = "") -> None:
    level, verb = (logging.INFO, "refused") if status < 500 else (logging.WARNING, "failed")
    logger.log(level, "%s %s: %d %s%s", verb, request, status, HTTPStatus(status).phrase, details)


async def _refuse(scope: Scope, start: Message, body: bytes, send: Send) -> None:
    status, headers = start["status"], Headers(raw=start["headers"])
    if headers.get("content-type") != "application/json":
        kept = {name: value for name, value in headers.items() if not name.startswith("content-")}
        shaped = dialect_of(scope["path"]).response(ApiError(body.decode(errors="replace"), status), kept)
        start, body = {**start, "headers": shaped.raw_headers}, bytes(shaped.body)
    log_refusal(_describe(scope), status, _details(body))
    await send(start)
    await send({"type": "http.response.body", "body": body})


def _notice_error_event(scope: Scope, last_body: bytes) -> None:
    """A model's text cannot pass for one, since JSON escapes its quotes."""
    if (at := last_body.rfind(ERROR_EVENT)) >= 0:
        event = last_body[at:].partition(b"\n")[0].removeprefix(b"data: ")
        logger.warning("failed %s within its stream%s", _describe(scope), _details(event))


def _describe(scope: Scope) -> str:
    words = scope["path"].split("/", _MOST_PATH_WORDS)
    request = f"{scope['method']} {'/'.join(word if word in _PATH_WORDS else '*' for word in words)}"
    with suppress(ValueError, TypeError):  # From a local proxy, the address is whatever X-Forwarded-For says.
        request += f" from {ipaddress.ip_address(scope['client'][0].partition('%')[0])}"
    return request


def _details(body: bytes) -> str:
    error = json.loads(body).get("error", {})
    code = error.get("code") or error.get("details", {}).get("error_code", "")
    # Further into a field, the names are the client's.
    found = {"code": code, "field": (error.get("param") or "").partition(".")[0]}
    return "".join(f", {label} {word}" for label, word in found.items() if _IDENTIFIER.fullmatch(word))
