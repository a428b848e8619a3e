"""One call: a name and its arguments, within a JSON object or side by side."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sooner.text.formats.arguments import Listed, Tagged
from sooner.text.formats.cursor import Cursor, MalformedError, Parse, run_whole
from sooner.text.formats.lark import Lark, spelled
from sooner.text.formats.marks import SIGNS
from sooner.text.formats.schemas import Schema
from sooner.text.formats.scribe import Scribe
from sooner.text.formats.values import JSON, read_items

ID_LENGTH = 9
"""Of the ids that a model writes, in letters and digits."""
_ID_RULE = f"/[a-zA-Z0-9]{{{ID_LENGTH}}}/"
_ID = re.compile("[a-zA-Z0-9]*")
_NAME = re.compile(rf"[^<>(){{}}\[\]\"'\n{SIGNS}]*")
_ARGUMENTS_KEYS = ("arguments", "parameters")


@dataclass(frozen=True)
class JsonCall:
    """`{"name": ..., "arguments": ...}`. The keys are read in any order."""

    arguments_key: str = "arguments"
    has_id: bool = False

    def read(self, cursor: Cursor, scribe: Scribe, *, must_be_known: bool = False) -> Parse[None]:
        seen: set[str] = set()

        def read_member() -> Parse[None]:
            key = yield from JSON.read_key(cursor)
            key = "arguments" if key in _ARGUMENTS_KEYS else key
            if key in seen or key not in ("name", "arguments", "type", "id"):
                raise MalformedError
            seen.add(key)
            if key == "arguments":
                yield from _read_json_arguments(cursor, scribe)
                return
            text = yield from _read_string(cursor)
            if key == "name":
                if not text or (must_be_known and text not in scribe.tools):
                    raise MalformedError
                scribe.name = cursor.marks.unmark(text)

        yield from cursor.expect("{")
        yield from read_items(cursor, "}", read_member, lambda comma: None)
        if "name" not in seen:
            raise MalformedError
        if "arguments" not in seen:
            scribe.arguments("{")

    def write(self, name: str, arguments: Mapping[str, Any], call_id: str) -> str:
        return JSON.write({"name": name, self.arguments_key: arguments} | ({"id": call_id} if self.has_id else {}))

    def rule(self, lark: Lark, name: str, schema: Schema) -> str:
        opening = spelled(f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": ')
        closing = f'", \\"id\\": \\"" {_ID_RULE} "\\"}}"' if self.has_id else '"}"'
        return f"{opening} {JSON.rule(lark, schema)} {closing}"


@dataclass(frozen=True, kw_only=True)
class NamedCall:
    before_name: str = ""
    before_id: str = ""
    """If the model writes an id, which follows the name."""
    before_arguments: str = ""
    arguments: Listed | Tagged = field(default_factory=Listed)
    after_arguments: str = ""

    def read(self, cursor: Cursor, scribe: Scribe, *, must_be_known: bool = False) -> Parse[None]:
        yield from cursor.expect(self.before_name)
        yield from cursor.spaces()
        scribe.name = name = (yield from cursor.run(_NAME)).strip()
        # Prose after an opening marker must not pass for the name of a call without arguments.
        if name not in scribe.tools and (must_be_known or len(name.split()) != 1):
            raise MalformedError
        if self.before_id and (yield from cursor.takes(self.before_id)):
            scribe.written_id = (yield from cursor.run(_ID))[-ID_LENGTH:]
        yield from cursor.expect(self.before_arguments)
        yield from self.arguments.read(cursor, scribe)
        yield from cursor.expect(self.after_arguments)

    def write(self, name: str, arguments: Mapping[str, Any], call_id: str) -> str:
        head = f"{self.before_name}{name}{self.before_id}{call_id if self.before_id else ''}{self.before_arguments}"
        return f"{head}{self.arguments.write(arguments)}{self.after_arguments}"

    def rule(self, lark: Lark, name: str, schema: Schema) -> str:
        head = [lark.text(self.before_name), spelled(name), lark.text(self.before_id), _ID_RULE * bool(self.before_id)]
        rest = [lark.text(self.before_arguments), self.arguments.rule(lark, schema), lark.text(self.after_arguments)]
        return " ".join([*head, *rest])


def _read_json_arguments(cursor: Cursor, scribe: Scribe) -> Parse[None]:
    """Some models write null for none, or the object's text as a string, as OpenAI's API does."""
    if (yield from cursor.sees("{")):
        yield from Listed().read(cursor, scribe)
        return
    text = "" if (yield from cursor.takes("null")) else (yield from _read_string(cursor))
    inner = Cursor(cursor.marks, text.strip() or "{}")

    def read_inner() -> Parse[None]:
        yield from Listed().read(inner, scribe)
        if (yield from inner.peek()):
            raise MalformedError

    run_whole(read_inner())


def _read_string(cursor: Cursor) -> Parse[str]:
    if not (quote := (yield from cursor.takes(*JSON.quotes))):
        raise MalformedError
    parts: list[str] = []
    yield from JSON.read_string(cursor, quote, parts.append)
    return "".join(parts)
