"""Each protocol's way of reporting an error. Most arise before a route is reached, so the path chooses."""

from collections.abc import Mapping
from typing import Any

from fastapi import Response

from sooner.server.errors import ApiError, json_response, to_json

MESSAGES_PATH, RESPONSES_PATH = "/v1/messages", "/v1/responses"
DONE = b"data: [DONE]\n\n"
ERROR_EVENT = b'data: {"error":'
"""How an error begins within a stream, in every dialect."""
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def named_event(event: Mapping[str, Any]) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), to_json(event))


class Dialect:
    """OpenAI's."""

    def body(self, error: ApiError) -> dict[str, Any]:
        return error.body()

    def response(self, error: ApiError, headers: Mapping[str, str] | None = None) -> Response:
        return json_response(self.body(error), error.status, headers or _HEADERS.get(error.status))

    def end_stream(self, error: ApiError, events_sent: int) -> bytes:
        return b"data: %b\n\n%b" % (to_json(self.body(error)), DONE)


class _Responses(Dialect):
    def end_stream(self, error: ApiError, events_sent: int) -> bytes:
        """OpenAI documents the fields at the top, and its client raises only if they are nested."""
        body = self.body(error)
        return named_event(body | body["error"] | {"type": "error", "sequence_number": events_sent})


class _Messages(Dialect):
    def body(self, error: ApiError) -> dict[str, Any]:
        own = {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
        details = {"details": {"error_code": error.code}} if error.code else {}
        return {"error": {"type": own.get(error.status, error.kind), "message": str(error), **details}, "type": "error"}

    def end_stream(self, error: ApiError, events_sent: int) -> bytes:
        return named_event(self.body(error))


_DIALECTS = {MESSAGES_PATH: _Messages(), RESPONSES_PATH: _Responses()}


def dialect_of(path: str) -> Dialect:
    return _DIALECTS.get("/".join(path.split("/", 3)[:3]), Dialect())
