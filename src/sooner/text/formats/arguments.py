"""The two ways to write a call's arguments: as a list in brackets, or each between tags."""

import json
import re
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from sooner.errors import RequestError
from sooner.text.formats.cursor import Cursor, MalformedError, Parse, words_of
from sooner.text.formats.lark import Lark, either, spelled
from sooner.text.formats.marks import SIGNS
from sooner.text.formats.schemas import Schema
from sooner.text.formats.scribe import Scribe
from sooner.text.formats.values import JSON, MOST_NESTING, Notation, escaped, is_record, kind_of, read_items, typed

_TAGGED_KEY = re.compile(rf"[^<>\n{SIGNS}]*")


@dataclass(frozen=True)
class Listed:
    notation: Notation = JSON
    are_keywords: bool = False
    """As in `(a=1)`, and otherwise as an object."""

    def read(self, cursor: Cursor, scribe: Scribe) -> Parse[None]:
        """All but the closing brace reaches the scribe."""
        opening, closing, assign = "()=" if self.are_keywords else "{}:"

        def read_member() -> Parse[None]:
            key = yield from self.notation.read_key(cursor, assign)
            scribe.arguments(f'"{escaped(key)}": ')
            yield from self._read_value(cursor, scribe, scribe.schema.kinds_of(key))

        yield from cursor.expect(opening)
        scribe.arguments("{")
        yield from read_items(cursor, closing, read_member, scribe.arguments)

    def write(self, arguments: Mapping[str, Any]) -> str:
        if not self.are_keywords:
            return self.notation.write(arguments)
        return f"({', '.join(f'{key}={self.notation.write(value)}' for key, value in arguments.items())})"

    def rule(self, lark: Lark, schema: Schema) -> str:
        if not self.are_keywords:
            return self.notation.rule(lark, schema)

        def member(key: str, value: Schema) -> str:
            return f"{spelled(f'{key}=')} {self.notation.rule(lark, value)}"

        return f'"(" {_members_rule(lark, schema, member, spelled(", "))} ")"'

    def _read_value(self, cursor: Cursor, scribe: Scribe, kinds: Set[str]) -> Parse[None]:
        """Small models quote numbers, and leave the quotes off digits that are a string."""
        quote = yield from cursor.sees(*self.notation.quotes)
        kind, parts = kind_of((yield from cursor.peek())), list[str]()
        if quote and "string" not in kinds:
            yield from cursor.takes(quote)
            yield from self.notation.read_string(cursor, quote, parts.append)
            scribe.arguments(typed("".join(parts), kinds, cursor.marks))
        elif quote or kind in ("array", "object"):
            scribe.announce()
            yield from self.notation.read(cursor, scribe.arguments)
        else:
            yield from self.notation.read(cursor, parts.append)
            is_string = kind == "number" and kind not in kinds and "string" in kinds
            scribe.arguments(f'"{parts[0]}"' if is_string else parts[0])
        scribe.announce()


@dataclass(frozen=True)
class Tagged:
    """Strings stand bare, so a value's type comes from the schema."""

    before_key: str
    after_key: str
    after_value: str
    followers: tuple[str, ...]
    """What may come after the last argument."""
    padding: str = ""
    """On both sides of a value."""
    gap: str = ""
    """After each argument."""
    words: Notation = JSON
    """For true, false and null."""

    def read(self, cursor: Cursor, scribe: Scribe) -> Parse[None]:
        """All but the closing brace reaches the scribe."""
        scribe.arguments("{")
        separator = ""
        while (yield from cursor.finds(self.before_key)):
            key = (yield from cursor.run(_TAGGED_KEY)).strip()
            yield from cursor.expect(self.after_key)
            scribe.arguments(f'{separator}"{escaped(key)}": ')
            scribe.announce()
            yield from self._read_value(cursor, scribe, scribe.schema.kinds_of(key))
            separator = ", "

    def write(self, arguments: Mapping[str, Any]) -> str:
        return "".join(
            f"{self.before_key}{key}{self.after_key}{self.padding}{self._write_value(value)}{self._closing}{self.gap}"
            for key, value in arguments.items()
        )

    def rule(self, lark: Lark, schema: Schema) -> str:
        def member(key: str, value: Schema) -> str:
            opening = f"{lark.text(self.before_key)} {spelled(key)} {lark.text(self.after_key + self.padding)}"
            return f"{opening} {self._value_rule(lark, value)} {lark.text(self.gap)}"

        return _members_rule(lark, schema, member, "")

    @property
    def _closing(self) -> str:
        return self.padding + self.after_value

    def _read_value(self, cursor: Cursor, scribe: Scribe, kinds: Set[str]) -> Parse[None]:
        yield from cursor.takes(self.padding)
        first = yield from cursor.peek()
        if kind_of(first) in kinds - {"string"} or "string" not in kinds:
            parts: list[str] = []
            yield from self._read_text(cursor, parts.append)
            scribe.arguments(typed("".join(parts), kinds, cursor.marks))
        else:
            scribe.arguments('"')
            yield from self._read_text(cursor, lambda text: scribe.arguments(escaped(text)))
            scribe.arguments('"')

    def _read_text(self, cursor: Cursor, write: Callable[[str], object]) -> Parse[None]:
        """A closing tag belongs to the text unless the call goes on as it should after it."""
        followers = (*words_of(self.before_key)[:1], *self.followers)
        while ending := (yield from cursor.until((self._closing, self.after_value), write)):
            space = yield from cursor.spaces()
            if (yield from cursor.sees(*followers)) or not (yield from cursor.peek()):
                return
            write(ending + space)
        raise MalformedError

    def _write_value(self, value: Any) -> str:
        if isinstance(value, Mapping | Sequence):
            return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return self.words.write(value)

    def _value_rule(self, lark: Lark, schema: Schema, depth: int = 0) -> str:
        """With its closing tag."""
        if (alternatives := schema.alternatives) and depth < MOST_NESTING:
            key = (id(schema.keywords), self._closing) if schema.target else object()
            return lark.shared(key, lambda: either(self._value_rule(lark, one, depth + 1) for one in alternatives))
        if "string" not in (kinds := schema.kinds()):
            is_word = kinds <= {"boolean", "null"}
            return f"{(self.words if is_word else JSON).rule(lark, schema)} {lark.text(self._closing)}"
        if schema.constants:
            schema = schema.within({"enum": [*map(self._write_value, schema.constants)]})
        elif schema.says_only() or (lark.is_lenient and schema.keywords.get("type") != "string"):
            schema = schema.within({"type": "string"})
        if string := lark.bare_string(schema, self._closing):
            return string
        if lark.is_lenient and schema.keywords:
            return self._value_rule(lark, schema.within({}))
        raise _unenforceable(schema)


def _members_rule(lark: Lark, schema: Schema, member: Callable[[str, Schema], str], separator: str) -> str:
    """For arguments that are not written as an object."""
    if not (lark.is_lenient or is_record(schema)):
        raise _unenforceable(schema)
    named = {key: value for part in schema.parts for key, value in part.properties.items()}
    return lark.members([(member(key, value), key in schema.required) for key, value in named.items()], separator)


def _unenforceable(schema: Schema) -> RequestError:
    return RequestError(
        f"this model's format for calls cannot enforce a schema with {', '.join(schema.keywords)[:200]} together; "
        "simplify the tool's parameters, or drop its strict"
    )
