"""An error as a client is told of it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from sooner.chat.errors import BodyError, explain
from sooner.errors import PromptTooLongError, SoonerError

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_MAX_MESSAGE = 1000


def to_json(value: Any) -> bytes:
    """ASCII, so that even a lone surrogate can be sent."""
    return json.dumps(value, separators=(",", ":")).encode()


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

    @property
    def kind(self) -> str:
        return _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")

    def body(self) -> dict[str, Any]:
        """In OpenAI's shape."""
        return {"error": {"message": str(self), "type": self.kind, "param": self.param, "code": self.code}}


def _explain_http(error: HTTPException) -> ApiError:
    """The framework's own words name no cause."""
    match error.status_code:
        case 400:
            return ApiError("the body cannot be read as JSON in UTF-8; encode it so")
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
