"""The names of an entry's columns, and a prompt made from them."""

import json
import re
import string
from collections.abc import Mapping
from typing import Any

from sooner.errors import OptionError, suggest


def normalise_key(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())


class Template:
    """Whatever stands in braces is a column's name. Nothing is evaluated, in it or in the cells."""

    def __init__(self, text: str) -> None:
        try:
            parts = list(string.Formatter().parse(text))
        except ValueError:
            parts = []
        self._parts = [(literal, name and normalise_key(name)) for literal, name, _, _ in parts]
        self.names = {name for _, name in self._parts if name}
        if not self.names or any(name == "" or spec or conversion for _, name, spec, conversion in parts):
            raise OptionError("--template must name columns, as in 'Extract: {review}'; double every other brace")

    def fill(self, fields: Mapping[str, Any]) -> str:
        if missing := sorted(self.names - fields.keys()):
            raise ValueError(f"there is no column {missing[0]!r} for --template; {suggest(missing[0], fields)}")
        return "".join(literal + _as_text(fields[name] if name else None) for literal, name in self._parts)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
