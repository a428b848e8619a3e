"""Other ways to state the same tools, for a template that fails on them as they are."""

import json
from collections.abc import Iterator
from typing import Any

from sooner.text.formats.schemas import Schema
from sooner.text.history.habits import Message
from sooner.text.spelled_tools import function_of

_SIMPLE_TYPES = ("string", "integer", "number", "boolean")


def restatements(tools: Any) -> Iterator[list[Message]]:
    """Each differs more than the last."""
    if isinstance(tools, list) and all(map(function_of, tools)):
        completed = [_completed(function_of(tool)) for tool in tools]
        for functions in (completed, map(_flattened, completed)):
            if (restated := [{"type": "function", "function": one} for one in functions]) != tools:
                yield restated


def _completed(function: Message) -> Message:
    parameters = {"type": "object", "properties": {}, **Schema(function.get("parameters")).keywords}
    return function | {"description": function.get("description") or "", "parameters": parameters}


def _flattened(function: Message) -> Message:
    """What a simple type cannot say is said in the description."""
    schema = Schema(function["parameters"])
    properties = {}
    for name, one in schema.properties.items():
        kind = one.keywords.get("type")
        if kind not in _SIMPLE_TYPES:
            kind = next(
                (kind for kind in ("string", "object", "array", "number", "boolean") if kind in one.kinds()), ""
            )
        flat = {"type": kind or "string"}
        properties[name] = flat | {"description": _described(one.keywords, {"type": kind})}
    parameters = {"type": "object", "properties": properties, "required": [*schema.required]}
    others = {key: value for key, value in schema.keywords.items() if key not in parameters}
    description = _described(others | {"description": function["description"]}, {})
    return function | {"description": description, "parameters": parameters}


def _described(keywords: Any, said: Message) -> str:
    rest = {key: value for key, value in keywords.items() if key != "description" and said.get(key, said) != value}
    note = f" Schema: {json.dumps(rest, ensure_ascii=False, default=str)}" if rest else ""
    return f"{keywords.get('description') or ''}{note}".strip()
