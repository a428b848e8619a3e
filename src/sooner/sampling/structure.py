"""The form that a request's answer must take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from json import dumps, loads
from typing import Any, Self

from sooner.checks import check_switch
from sooner.errors import OptionError, one_line, suggest

# Free whitespace cuts the forced runs short, and small models get lost in it. A schema's "x-guidance" overrides this.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_KINDS = ("json", "json_object", "regex", "choice", "grammar")


@dataclass(frozen=True, kw_only=True)
class StructuredOutputs:
    """Exactly one of the first five fields, which have vLLM's names."""

    json: Any = None
    """A JSON schema: a dict, its text, or a Pydantic model. It is kept as text."""
    json_object: bool = False
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """In Lark or GBNF."""
    starts_after: str | None = None
    """A single token, such as `</think>`, up to which the answer is free."""
    _model: Any = field(default=None, repr=False, compare=False)
    """The Pydantic class that `json` was given as."""

    @classmethod
    def from_option(cls, option: Any) -> Self | None:
        if option is None or isinstance(option, cls):
            return option
        if _is_model(option):
            return cls(json=option)
        if not isinstance(option, Mapping):
            raise OptionError(f"structured_outputs must be a mapping such as {{'regex': '[0-9]+'}}, not {option!r}")
        known = [one.name for one in fields(cls) if one.name != "_model"]
        for name in option:
            if name not in known:
                raise OptionError(f"structured_outputs has no key {name!r}; {suggest(str(name), known)}")
        return cls(**{name: value for name, value in option.items() if value is not None})

    def __post_init__(self) -> None:
        check_switch("json_object", self.json_object)
        if sum(getattr(self, kind) not in (None, False) for kind in _KINDS) != 1:
            raise OptionError(f"structured_outputs must be given exactly one of {', '.join(_KINDS)}")
        for name in ("regex", "grammar", "starts_after"):
            if not isinstance(getattr(self, name), str | None):
                raise OptionError(f"{name} must be text, not {getattr(self, name)!r}")
        if self.choice is not None:
            choices = self.choice if isinstance(self.choice, list | tuple) else ()
            if not choices or not all(isinstance(choice, str) for choice in choices):
                raise OptionError(f"choice must be a non-empty list of texts, not {self.choice!r}")
            object.__setattr__(self, "choice", tuple(choices))
        if _is_model(self.json):
            object.__setattr__(self, "_model", self.json)
        if self.json is not None:
            object.__setattr__(self, "json", _schema_text(self.json))

    @property
    def is_json(self) -> bool:
        return self.json is not None or self.json_object

    def without_class(self) -> Self:
        """For another process, which may be unable to import the caller's class."""
        return replace(self, _model=None) if self._model else self

    def parse(self, answer: str) -> Any:
        """A JSON answer's value, or ValueError."""
        text = answer.split(self.starts_after, 1)[-1] if self.starts_after else answer
        return self._model.model_validate_json(text) if self._model else loads(text)


def _is_model(schema: Any) -> bool:
    """Told without importing Pydantic."""
    return hasattr(schema, "model_json_schema")


def _schema_text(schema: Any) -> str:
    try:
        schema = loads(schema) if isinstance(schema, str) else schema
        schema = schema.model_json_schema() if _is_model(schema) else schema
        if isinstance(schema, dict):
            return dumps(schema, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"the JSON schema is not valid JSON ({one_line(error)}); correct it") from None
    raise OptionError(f"a JSON schema must be an object, not {schema!r}")
