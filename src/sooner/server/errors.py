"""Errors in OpenAI's shape."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from sooner.chat.errors import BodyError, explain
from sooner.errors import PromptTooLongError, SoonerError

ERROR_EVENT = b'data: {"error":'
"""How an error begins within a stream."""
_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_MAX_MESSAGE = 1000


def to_json(value: Any) -> bytes:
    """ASCII, so that even a lone surrogate can be sent."""
    return json.dumps(value, separators=(",", ":")).encode()


def to_events(events: Sequence[Any], *, are_last: bool = False) -> bytes:
    return b"".join(b"data: %b\n\n" % to_json(event) for event in events) + b"data: [DONE]\n\n" * are_last


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")


class ApiError(SoonerError):
    def __init__(self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message if len(message) <= _MAX_MESSAGE else f"{message[:_MAX_MESSAGE]}...")
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, BodyError):
            return cls(str(error), param=error.param, code=error.code)
        if isinstance(error, RequestValidationError):
            return _explain(error.errors())
        if isinstance(error, HTTPException):
            return _explain_http(error)
        return cls(str(error), code="context_length_exceeded" if isinstance(error, PromptTooLongError) else None)

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        return json_response(self.body(), self.status, headers or _HEADERS.get(self.status))


def _explain_http(error: HTTPException) -> ApiError:
    """The framework's own words name no cause. Clients take a bare "Not Found" for a wrong model."""
    match error.status_code:
        case 400:
            return ApiError("the body cannot be read as JSON in UTF-8; encode it so")
        case 404:
            message = "this server has no such route; use /v1/chat/completions, or another that /openapi.json lists"
            return ApiError(message, 404, code="unknown_route")
        case 405:
            allowed = (error.headers or {}).get("Allow", "another")
            return ApiError(f"this route does not take that method; use {allowed}", 405, code="method_not_allowed")
    return ApiError(str(error.detail), error.status_code)


def _explain(problems: Sequence[Mapping[str, Any]]) -> ApiError:
    problem = max(problems, key=lambda one: len(one["loc"]))
    if problem["type"] == "json_invalid":
        return ApiError(f"the body is not valid JSON ({problem['ctx']['error']} at character {problem['loc'][-1]})")
    if len(problem["loc"]) == 1:
        return ApiError("the body must be a JSON object, sent with Content-Type: application/json")
    return ApiError.of(explain([{**one, "loc": one["loc"][1:]} for one in problems]))
