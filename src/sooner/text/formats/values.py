"""The notations in which models write values. Each is read into JSON as it arrives."""

import json
import re
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from typing import Any

from sooner.text.formats.cursor import Cursor, MalformedError, Parse, Write, run_whole
from sooner.text.formats.lark import Lark, either, spelled
from sooner.text.formats.marks import SIGNS, Marks
from sooner.text.formats.schemas import Schema

MOST_NESTING = 64
STARTS = {"null": "nN", "boolean": "tTfF", "number": "-0123456789", "array": "[", "object": "{"}
"""The first characters of all values but strings."""

_WORDS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(rf"[^:=,(){{}}\[\]<\n{SIGNS}]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_JSON_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_PYTHON_ESCAPES = dict(zip("\"'\\abfnrtv0", "\"'\\\a\b\f\n\r\t\v\0", strict=True)) | {"\n": ""}
_CHARACTER = re.compile(".", re.DOTALL)
_DIGITS = {letter: (re.compile(f"[0-9a-fA-F]{{{count}}}"), count) for letter, count in {"x": 2, "u": 4, "U": 8}.items()}
_LOW_SURROGATE = re.compile(r"\\u[dD][c-fC-F][0-9a-fA-F]{2}")


@dataclass(frozen=True)
class Notation:
    """Reading is wider than writing: every notation also takes JSON, either quote, and Python's words."""

    comma: str = ", "
    colon: str = ": "
    raw_quote: str | None = None
    """Around a string that has no escapes. Keys are then bare, and sorted."""
    is_python: bool = False

    def read(self, cursor: Cursor, write: Write, depth: int = 0) -> Parse[None]:
        if quote := (yield from cursor.takes(*self.quotes)):
            write('"')
            yield from self.read_string(cursor, quote, lambda text: write(escaped(text)))
            write('"')
        elif depth > MOST_NESTING:
            raise MalformedError
        elif bracket := (yield from cursor.takes("{", "[")):
            closing = "}" if bracket == "{" else "]"

            def read_item() -> Parse[None]:
                if bracket == "{":
                    write(f'"{escaped((yield from self.read_key(cursor)))}": ')
                yield from self.read(cursor, write, depth + 1)

            write(bracket)
            yield from read_items(cursor, closing, read_item, write)
            write(closing)
        else:
            word = yield from cursor.run(_WORD)
            if word not in _WORDS and not _NUMBER.fullmatch(word):
                raise MalformedError
            write(_WORDS.get(word, word))

    def read_key(self, cursor: Cursor, assign: str = ":") -> Parse[str]:
        """With what stands between it and its value."""
        if quote := (yield from cursor.takes(*self.quotes)):
            parts: list[str] = []
            yield from self.read_string(cursor, quote, parts.append)
            key = "".join(parts)
        elif not (self.raw_quote or assign == "=") or not (key := (yield from cursor.run(_BARE_KEY)).strip()):
            raise MalformedError
        yield from cursor.expect(assign)
        yield from cursor.spaces()
        return key

    def read_string(self, cursor: Cursor, quote: str, write: Write) -> Parse[None]:
        """From just inside its quote."""
        endings = (quote,) if quote == self.raw_quote else (quote, "\\")
        while (ending := (yield from cursor.until(endings, write))) != quote:
            if ending is None:
                raise MalformedError
            write((yield from self._read_escape(cursor)))

    @property
    def quotes(self) -> tuple[str, ...]:
        own = (self.raw_quote,) if self.raw_quote else ('"' * 3, "'" * 3) if self.is_python else ()
        return (*own, '"', "'")

    def write(self, value: Any) -> str:
        if isinstance(value, Mapping):
            items = (f"{self.write_key(key)}{self.colon}{self.write(value[key])}" for key in self.in_order(value))
            return f"{{{self.comma.join(items)}}}"
        if isinstance(value, list | tuple):
            return f"[{self.comma.join(map(self.write, value))}]"
        if isinstance(value, str) and self.raw_quote:
            return f"{self.raw_quote}{value}{self.raw_quote}"
        return str(value) if self.is_python and not isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    def write_key(self, key: str) -> str:
        return key if self.raw_quote else json.dumps(key, ensure_ascii=False)

    def in_order(self, members: Mapping[str, Any]) -> list[str]:
        return sorted(members, key=str.lower) if self.raw_quote else list(members)

    def rule(self, lark: Lark, schema: Schema, depth: int = 0) -> str:
        """Where this notation cannot say what the schema does, JSON stands in."""
        own = None
        if (self.raw_quote or self.is_python) and depth < MOST_NESTING:
            if (target := schema.target) and schema.says_only("$ref"):
                return lark.shared(id(target.keywords), lambda: self.rule(lark, target, depth + 1))
            own = self._own_rule(lark, schema, lambda inner: self.rule(lark, inner, depth + 1))
        return lark.rule(own) if own else lark.json(schema.standalone())

    def _own_rule(self, lark: Lark, schema: Schema, rule: Callable[[Schema], str]) -> str | None:
        if alternatives := schema.alternatives:
            return either(map(rule, alternatives))
        kind, comma = schema.keywords.get("type"), spelled(self.comma)
        if kind in ("boolean", "null") and schema.says_only("type"):
            return either(spelled(self.write(one)) for one in ([True, False] if kind == "boolean" else [None]))
        if kind == "array" and schema.says_only("type", "items"):
            item = rule(schema.within(schema.keywords.get("items")))
            return f'"[" ({item} ({comma} {item})*)? "]"'
        if is_record(schema):
            named = schema.properties
            members = [
                (f"{spelled(self.write_key(key) + self.colon)} {rule(named[key])}", key in schema.required)
                for key in self.in_order(named)
            ]
            return f'"{{" {lark.members(members, comma)} "}}"'
        if self.raw_quote and (string := lark.bare_string(schema, self.raw_quote)):
            return f"{lark.text(self.raw_quote)} {string}"
        return None

    def _read_escape(self, cursor: Cursor) -> Parse[str]:
        """One that the notation lacks stays as it is written, as in Python."""
        letter = yield from cursor.short(_CHARACTER, 1)
        if (simple := (_PYTHON_ESCAPES if self.is_python else _JSON_ESCAPES).get(letter)) is not None:
            return simple
        is_numeric = letter == "u" or (self.is_python and letter in _DIGITS)
        if not is_numeric or not (digits := (yield from cursor.short(*_DIGITS[letter]))):
            return f"\\{letter}"
        code = int(digits, 16)
        if 0xD800 <= code < 0xDC00 and (low := (yield from cursor.short(_LOW_SURROGATE, 6))):
            code = 0x10000 + ((code - 0xD800) << 10) + int(low[2:], 16) - 0xDC00
        return "\ufffd" if 0xD800 <= code < 0xE000 or code > 0x10FFFF else chr(code)


JSON = Notation()
PYTHON = Notation(is_python=True)


def read_items(cursor: Cursor, closing: str, read_item: Callable[[], Parse[None]], write: Write) -> Parse[None]:
    """From just inside a bracket to just after its partner."""
    separator = ""
    while not (yield from cursor.finds(closing)):
        write(separator)
        yield from read_item()
        if not (yield from cursor.finds(",")):
            yield from cursor.expect(closing)
            return
        separator = ", "


def is_record(schema: Schema) -> bool:
    """Whether any object with just the properties that it names will do."""
    is_plain = schema.says_only("type", "properties", "required", "additionalProperties")
    return is_plain and schema.keywords.get("type") == "object" and "properties" in schema.keywords


def escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def kind_of(value: str) -> str:
    """From its first character."""
    return next((kind for kind, starts in STARTS.items() if value[:1] and value[0] in starts), "string")


def typed(text: str, kinds: Set[str], marks: Marks) -> str:
    """JSON for a value that was written as bare text. It is a string unless it spells another of `kinds`."""
    cursor, parts = Cursor(marks, text.strip()), list[str]()

    def read() -> Parse[None]:
        yield from JSON.read(cursor, parts.append)
        if (yield from cursor.peek()):
            raise MalformedError

    try:
        if kind_of(text.strip()) in kinds - {"string"}:
            run_whole(read())
    except MalformedError:
        parts.clear()
    return "".join(parts) or f'"{escaped(text)}"'
