"""What is wrong with a request's body."""

from collections.abc import Mapping, Sequence
from typing import Any

from sooner.errors import RequestError


class BodyError(RequestError):
    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code


def explain(problems: Sequence[Mapping[str, Any]]) -> BodyError:
    """One of pydantic's problems, whose `loc` starts at a field of the body.

    Of the forms that a field may take, the one that matched furthest explains best, and else one of the right type.
    """
    problem = max(problems, key=lambda one: (len(one["loc"]), not one["type"].endswith("_type")))
    # Pydantic puts the names of a union's types among those of the fields.
    parts = [part for part in map(str, problem["loc"]) if part.replace("_", "").isalnum() and part == part.lower()]
    param = ".".join(parts).removesuffix(".str").removesuffix(".int")
    return BodyError(f"{param or 'the request'}: {problem['msg']}", param=param or None)
