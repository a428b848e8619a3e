"""What parsers and grammars need to know of a JSON schema. A client's schema may have any shape."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

KINDS = frozenset(("string", "number", "boolean", "null", "array", "object"))
_KIND_OF_TYPE = {str: "string", int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}
_NOTES = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "x-guidance"}
    | {"$schema", "$id", "$comment", "$defs", "definitions"}
)
_MOST_PARTS = 256
_BEYOND_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9kbB]")
"""Look-around, back-references and word boundaries."""


class Schema:
    def __init__(self, keywords: Any, root: Mapping[str, Any] | None = None) -> None:
        self.keywords: Mapping[str, Any] = keywords if isinstance(keywords, Mapping) else {}
        self.root = self.keywords if root is None else root

    def within(self, keywords: Any) -> "Schema":
        return Schema(keywords, self.root)

    def says_only(self, *names: str) -> bool:
        return self.keywords.keys() <= _NOTES.union(names)

    @property
    def target(self) -> "Schema | None":
        """What its `$ref` points to."""
        if not isinstance(reference := self.keywords.get("$ref"), str) or not reference.startswith("#"):
            return None
        found: Any = self.root
        for step in unquote(reference).split("/")[1:]:
            found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, Mapping) else None
        return None if found is None else self.within(found)

    @property
    def alternatives(self) -> "list[Schema]":
        """Schemas of which this is just the union, if there are such."""
        if (target := self.target) and self.says_only("$ref"):
            return [target]
        for name in ("anyOf", "allOf"):
            listed = self._listed(name)
            if listed and self.says_only(name) and (name == "anyOf" or len(listed) == 1):
                return [*map(self.within, listed)]
        return [self.within({**self.keywords, "type": one}) for one in self._listed("type")]

    @property
    def constants(self) -> list[Any] | None:
        return [self.keywords["const"]] if "const" in self.keywords else self._listed("enum") or None

    @property
    def properties(self) -> "dict[str, Schema]":
        """Those that it names, as required or otherwise."""
        listed = self.keywords.get("properties")
        named = {name: self.within(one) for name, one in listed.items()} if isinstance(listed, Mapping) else {}
        return named | {name: self.within({}) for name in self.required if name not in named}

    @property
    def required(self) -> list[str]:
        return [*map(str, self._listed("required"))]

    def kinds(self) -> frozenset[str]:
        """Of the values that it may allow."""
        found = set()
        for part in self.parts():
            types = part._listed("type") or [part.keywords.get("type")]
            found |= {"number" if one == "integer" else one for one in types if isinstance(one, str)}
            found |= {_KIND_OF_TYPE.get(type(one), "null") for one in part.constants or ()}
        return KINDS & found or KINDS

    def kinds_of(self, name: str) -> frozenset[str]:
        """Of a property."""
        found = [one.kinds() for part in self.parts() if (one := part.properties.get(name))]
        return frozenset().union(*found) or KINDS

    def parts(self) -> "Iterator[Schema]":
        """Itself, and what it refers to or combines."""
        parts = [self]
        for part in parts:
            yield part
            if len(parts) < _MOST_PARTS:
                parts += [part.within(one) for name in ("anyOf", "oneOf", "allOf") for one in part._listed(name)]
                parts += [target] if (target := part.target) else []

    def standalone(self) -> dict[str, Any]:
        """With whatever it refers to."""
        if self.keywords is self.root or (moved := _moved(self.keywords)) == self.keywords:
            return dict(self.keywords)
        return {**moved, "$defs": {"root": _moved(self.root)}}

    def _listed(self, name: str) -> list[Any]:
        return listed if isinstance(listed := self.keywords.get(name), list) else []


def without_hard_patterns(value: Any) -> Any:
    """Schema generators write patterns that no grammar can follow."""
    if isinstance(value, Mapping):
        return {
            key: one if key in ("const", "enum") else without_hard_patterns(one)
            for key, one in value.items()
            if not (key == "pattern" and isinstance(one, str) and _BEYOND_REGULAR.search(one))
        }
    return [*map(without_hard_patterns, value)] if isinstance(value, list) else value


def _moved(value: Any) -> Any:
    """With references into the root's new place."""
    if isinstance(value, Mapping):
        return {
            key: re.sub("^#", "#/$defs/root", one) if key == "$ref" and isinstance(one, str) else _moved(one)
            for key, one in value.items()
        }
    return [*map(_moved, value)] if isinstance(value, list) else value
