"""Characters that take the place of others while a chat template runs."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, is_dataclass
from typing import Any

from sooner.errors import RequestError

CANDIDATES = range(0x1D000, 0x30000)
_SURROGATE = re.compile("[\ud800-\udfff]")
_JSON_ESCAPE = re.compile(r"\\ud8[0-9a-f]{2}\\ud[c-f][0-9a-f]{2}")


@dataclass(frozen=True)
class MaskedText:
    text: str
    originals: Mapping[str, str] = field(default_factory=dict)
    """The character that each substitute in `text` hides."""
    opens_answer: bool | None = None
    """For a chat's prompt, whether it ends where the assistant's turn begins."""


class Substitutes:
    """Characters that occur nowhere in `context`, one for each character that is hidden."""

    def __init__(self, *context: Any) -> None:
        self._unused = _unused_characters(context)
        self._chosen: dict[str, str] = {}

    def __getitem__(self, original: str) -> str:
        if original not in self._chosen:
            self._chosen[original] = next(self._unused)
        return self._chosen[original]

    def attach(self, text: str) -> MaskedText:
        for original, substitute in self._chosen.items():  # The template may have written it as ASCII-only JSON.
            text = text.replace(_escape(substitute), substitute if _escape(original) == original else _escape(original))
        return MaskedText(text, {substitute: original for original, substitute in self._chosen.items()})


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy, made of dicts and lists, with every string in it changed."""
    if isinstance(value, str):
        return change(value)
    if hasattr(value, "model_dump"):  # As OpenAI's client returns tool calls.
        value = value.model_dump(exclude_none=True)
    elif is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {change(key) if isinstance(key, str) else key: map_strings(one, change) for key, one in value.items()}
    if isinstance(value, list | tuple | set):
        return [map_strings(one, change) for one in value]
    return value


def mended(value: Any) -> Any:
    """A plain copy with U+FFFD for each lone surrogate, which clients leave when they cut an emoji in half."""
    try:
        return map_strings(value, mend)
    except RecursionError:
        raise RequestError("the messages or template variables are nested too deeply; flatten them") from None


def mend(text: str) -> str:
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def _unused_characters(context: Any) -> Iterator[str]:
    """Those that no filter or normaliser changes: printable, without case, and with no other form."""
    used: set[str] = set()

    def note(text: str) -> str:
        used.update(() if text.isascii() else text, _JSON_ESCAPE.findall(text))
        return text

    map_strings(context, note)
    for one in map(chr, CANDIDATES):
        is_stable = unicodedata.category(one) in ("So", "Lo") and not unicodedata.decomposition(one)
        if is_stable and one not in used and _escape(one) not in used:
            yield one
    raise RequestError("the messages spell a control token and hold nearly all of Unicode; send them in parts")


def _escape(character: str) -> str:
    return json.dumps(character)[1:-1]
