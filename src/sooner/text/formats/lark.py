"""Builds a grammar in llguidance's Lark."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from sooner.errors import RequestError
from sooner.sampling.structure import JSON_LAYOUT
from sooner.text.formats.marks import Marks
from sooner.text.formats.schemas import Schema

ANY_TEXT = "/(?s:.*)/"
"""It holds no added token."""
_MOST_CHARACTERS = 2**21
_STRING_KEYWORDS = ("type", "minLength", "maxLength", "pattern", "format")
_DATE = (
    "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    "|[0-9]{2}(0[48]|[2468][048]|[13579][26])-02-29|2000-02-29"
)
_HOUR = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_HOUR})"
_HOST = r"[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*(\.[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*)*"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-f]{1,4}"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": "P([0-9]+W|[0-9]+[YMD]|([0-9]+D)?T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S))",
    "email": rf"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"{_HEX}(:{_HEX}){{7}}|({_HEX}(:{_HEX}){{0,3}})?::({_HEX}(:{_HEX}){{0,2}})?",
    "uri": "[a-z][a-z0-9+.-]*:[!#-;=?-Z_a-z~]+",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
"""llguidance knows formats only within JSON."""


class Lark:
    """Methods take and give expressions. An empty one matches nothing but the empty text."""

    def __init__(self, marks: Marks) -> None:
        self.is_lenient = False
        """Whether keywords that cannot be enforced are passed over."""
        self._marks = marks
        self._characters = 0
        self._bodies: dict[str, str] = {}
        self._names: dict[object, str] = {}

    def source(self, start: str) -> str:
        rules = (f"{name}: {body}" for name, body in self._bodies.items())
        return "\n".join(["%llguidance {}", f"start: {start}", *rules])

    def is_token(self, marker: str) -> bool:
        return marker in self._marks.ids

    def text(self, literal: str) -> str:
        """Of the format, whose markers may be tokens."""
        ids = self._marks.ids
        return " ".join(f"<[{ids[part]}]>" if part in ids else spelled(part) for part in self._marks.split(literal))

    def rule(self, body: str) -> str:
        return self.shared(body, lambda: body) if body else ""

    def shared(self, key: object, make_body: Callable[[], str]) -> str:
        """One rule for each key. Its body may refer to it."""
        if key not in self._names:
            name = self._names[key] = f"rule_{len(self._names)}"
            self._bodies[name] = make_body() or '""'
            self._spend(self._bodies[name])
        return self._names[key]

    def terminal(self, body: str) -> str:
        if (key := ("terminal", body)) not in self._names:
            name = self._names[key] = f"TERMINAL_{len(self._names)}"
            self._bodies[name] = body
        return self._names[key]

    def text_through(self, literal: str) -> str:
        """Any text, up to and with the literal."""
        if self.is_token(literal):
            return f"{self.terminal(ANY_TEXT)} {self.text(literal)}"
        name = f"lazy_{len(self._bodies)}"
        self._bodies[f"{name}[lazy]"] = f"{ANY_TEXT} {spelled(literal)}"
        return name

    def json(self, schema: Mapping[str, Any]) -> str:
        own = schema.get("x-guidance")
        options = JSON_LAYOUT | {"lenient": self.is_lenient} | (own if isinstance(own, dict) else {})
        body = f"%json {json.dumps({**schema, 'x-guidance': options})}"
        self._spend(body)
        return self.rule(body)

    def bare_string(self, schema: Schema, closing: str) -> str | None:
        """A string without escapes, and the literal that ends it. None if the schema asks for more than this can do."""
        lead, *rest = parts = self._marks.split(closing)
        lead, rest = ("", parts) if self.is_token(lead) else (lead, rest)
        after = self.text("".join(rest))
        if constants := schema.constants:
            are_texts = schema.says_only("type", "enum", "const") and all(isinstance(one, str) for one in constants)
            return f"{either(spelled(one + lead) for one in constants)} {after}" if are_texts else None
        if schema.keywords.get("type") != "string" or not (self.is_lenient or schema.says_only(*_STRING_KEYWORDS)):
            return None
        least, most, pattern, form = (schema.keywords.get(name) for name in _STRING_KEYWORDS[1:])
        if not (isinstance(least, int | None) and isinstance(most, int | None) and isinstance(pattern, str | None)):
            return None
        conditions = [f"/(?s:.{{{least or 0},{'' if most is None else most}}})/"]
        conditions += [_searching(pattern)] if pattern else []
        if str(form) in _FORMATS:
            conditions.append(f"/{_FORMATS[str(form)]}/")
        elif form is not None and not self.is_lenient:
            return None
        conditions += [f"~({ANY_TEXT} {spelled(lead.strip())} {ANY_TEXT})"] if lead.strip() else []
        body = " & ".join(conditions)
        return f"{self.terminal(f'({body}) {spelled(lead)}')} {after}"

    def members(self, members: Sequence[tuple[str, bool]], separator: str) -> str:
        """Each (expression, is_required) at most once and in order, with the separator between them."""
        first = rest = ""
        may_be_empty = True
        for member, is_required in reversed(members):
            from_here = f"{member} {rest}"
            first = self.rule(from_here if is_required or not first else f"{from_here} | {first}")
            rest = self.rule(f"({separator} {member}){'' if is_required else '?'} {rest}")
            may_be_empty &= not is_required
        return f"{first}?" if first and may_be_empty else first

    def _spend(self, text: str) -> None:
        """A small schema can refer to a large part of itself many times."""
        self._characters += len(text)
        if self._characters > _MOST_CHARACTERS:
            raise RequestError("the tools' parameters are too large to enforce; simplify them, or offer fewer tools")


def spelled(text: str) -> str:
    """Never as an added token."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


def either(expressions: Iterable[str]) -> str:
    listed = [one.strip() for one in expressions]
    return f"({' | '.join(filter(None, listed))}){'' if all(listed) else '?'}" if any(listed) else ""


def _searching(pattern: str) -> str:
    """A schema's pattern may match anywhere, and a terminal must match all."""
    is_pinned_at_end = re.search(r"(?<!\\)(\\\\)*\$\Z", pattern)
    inner = (pattern[:-1] if is_pinned_at_end else pattern).removeprefix("^")
    inner = re.sub(r"\\.|[/\n]", lambda found: {"/": "\\/", "\n": "\\n"}.get(found[0], found[0]), inner)
    return f"/{'' if pattern.startswith('^') else '(?s:.*)'}(?:{inner}){'' if is_pinned_at_end else '(?s:.*)'}/"
