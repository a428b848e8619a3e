"""What parsers and grammars need to know of a JSON schema. A client's schema may have any shape."""

import re
from collections.abc import Collection, Mapping
from functools import cached_property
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
    """There is one for each part of a root, so that what is referred to often is worked out once."""

    def __init__(self, keywords: Any, owner: "Schema | None" = None) -> None:
        self.keywords: Mapping[str, Any] = keywords if isinstance(keywords, Mapping) else {}
        self.root: Mapping[str, Any] = owner.root if owner else self.keywords
        self._known: dict[int, Schema] = owner._known if owner else {id(self.keywords): self}

    def within(self, keywords: Any) -> "Schema":
        if not isinstance(keywords, Mapping):
            return Schema({}, self)
        return self._known.get(id(keywords)) or self._known.setdefault(id(keywords), Schema(keywords, self))

    def says_only(self, *names: str) -> bool:
        return self.keywords.keys() <= _NOTES.union(names)

    @cached_property
    def target(self) -> "Schema | None":
        """What its `$ref` points to."""
        if not isinstance(reference := self.keywords.get("$ref"), str) or not reference.startswith("#"):
            return None
        found: Any = self.root
        for step in unquote(reference).split("/")[1:]:
            if isinstance(found, list):
                found = found[int(step)] if re.fullmatch("[0-9]{1,9}", step) and int(step) < len(found) else None
            else:
                found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, Mapping) else None
        return None if found is None else self.within(found)

    @cached_property
    def alternatives(self) -> "list[Schema]":
        """Schemas of which this is just the union, if there are such."""
        if (target := self.target) and self.says_only("$ref"):
            return [target]
        for name in ("anyOf", "allOf"):
            listed = self._listed(name)
            if listed and self.says_only(name) and (name == "anyOf" or len(listed) == 1):
                return [*map(self.within, listed)]
        return [self.within({**self.keywords, "type": one}) for one in dict.fromkeys(map(str, self._listed("type")))]

    @cached_property
    def constants(self) -> list[Any] | None:
        return [self.keywords["const"]] if "const" in self.keywords else self._listed("enum") or None

    @cached_property
    def properties(self) -> "dict[str, Schema]":
        """Those that it names, as required or otherwise."""
        listed = self.keywords.get("properties")
        named = {name: self.within(one) for name, one in listed.items()} if isinstance(listed, Mapping) else {}
        return named | {name: self.within({}) for name in self.required if name not in named}

    @cached_property
    def required(self) -> Collection[str]:
        return dict.fromkeys(map(str, self._listed("required")))

    def kinds(self) -> frozenset[str]:
        """Of the values that it may allow."""
        return self._kinds

    def kinds_of(self, name: str) -> frozenset[str]:
        """Of a property."""
        found = [one.kinds() for part in self.parts if (one := part.properties.get(name))]
        return frozenset().union(*found) or KINDS

    @cached_property
    def parts(self) -> "list[Schema]":
        """Itself, and what it refers to or combines."""
        parts, seen = [self], {self}
        for part in parts:
            for one in part._combined[: _MOST_PARTS - len(parts)]:
                parts += [one] * (one not in seen)
                seen.add(one)
        return parts

    def standalone(self) -> dict[str, Any]:
        """With just what it refers to."""
        if self.keywords is self.root:
            return dict(self.keywords)
        targets: list[Schema] = []
        numbers: dict[Schema, int] = {}

        def moved(value: Any) -> Any:
            if not isinstance(value, Mapping):
                return [*map(moved, value)] if isinstance(value, list) else value
            copy = {key: moved(one) for key, one in value.items()}
            if "$ref" in value and (target := self.within(value).target):
                targets.extend([target] * (target not in numbers))
                copy["$ref"] = f"#/$defs/{numbers.setdefault(target, len(numbers))}"
            return copy

        own: dict[str, Any] = moved(self.keywords)
        definitions = {str(number): moved(target.keywords) for number, target in enumerate(targets)}  # They grow.
        return own | {"$defs": definitions} if definitions else own

    @cached_property
    def _combined(self) -> "list[Schema]":
        listed = [self.within(one) for name in ("anyOf", "oneOf", "allOf") for one in self._listed(name)]
        return [self.target, *listed] if self.target else listed

    @cached_property
    def _own_kinds(self) -> frozenset[str]:
        types = self._listed("type") or [self.keywords.get("type")]
        found = {"number" if one == "integer" else one for one in types if isinstance(one, str)}
        return KINDS & (found | {_KIND_OF_TYPE.get(type(one), "null") for one in self.constants or ()})

    @cached_property
    def _kinds(self) -> frozenset[str]:
        return frozenset().union(*(part._own_kinds for part in self.parts)) or KINDS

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
