"""The base of every request's body, and validators that refuse by name what Sooner does not support."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    WrapValidator,
    model_validator,
)
from pydantic_core import InitErrorDetails, PydanticCustomError

ONLY_TEXT = "this server reads only text, calls and their results, so leave it out"
HOSTED = "this server runs no tools of its own, so leave it out"


def of_type(*kinds: str, remedy: str) -> BeforeValidator:
    """Refuses by name an object of any other `type`. One that has none is of the first."""

    def check(given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if (kind := given.get("type") or kinds[0]) not in kinds:
            context = {"kind": ascii(kind)[:64], "remedy": remedy}
            raise PydanticCustomError("unsupported", "the type {kind} is not supported; {remedy}", context)
        return given | {"type": kind}

    return BeforeValidator(check)


def _without_tags(given: Any, validate: Callable[[Any], Any]) -> Any:
    try:
        return validate(given)
    except ValidationError as error:
        problems = [
            InitErrorDetails(type=PydanticCustomError(one["type"], one["msg"]), loc=one["loc"][1:], input=None)
            for one in error.errors()
        ]
        raise ValidationError.from_exception_data(error.title, problems) from None


UNTAGGED = WrapValidator(_without_tags)
"""It follows a `Discriminator`, whose errors have the object's type in their path, where it passes for a field."""


def refused(remedy: str, *harmless: Any) -> BeforeValidator:
    """For a field that would change the answer, and so must not be ignored."""

    def check(given: Any) -> None:
        if given not in harmless:
            raise PydanticCustomError("unsupported", f"this option is not supported here; {remedy}")

    return BeforeValidator(check)


Unsupported = Annotated[None, refused("leave it out", False, "", [], {})]


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        """Clients send null for what they leave to the server."""
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given
