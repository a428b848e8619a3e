"""Keeps callers' text from becoming control tokens.

Before the template runs, one character of whatever could spell a marker gives way to a stand-in. Neither the template
nor the tokenizer then sees a marker there, and `MaskedEncoder` puts the character back.
"""

import json
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any

from sooner.errors import RequestError
from sooner.text import reasoning, spelled_tools, tool_calls
from sooner.text.chat_template import ROLES

_ASSISTANT_TAGS = {reasoning.OPEN, reasoning.CLOSE, tool_calls.OPEN, tool_calls.CLOSE}
_TAG = re.compile(r"[^\w\s].*[^\W\d].*[^\w\s]")
_LONGEST = 48
"""A longer marker is known by this many characters."""

# What a template's source shows it to do.
_QUOTED_TAG = re.compile(r"""['"](</?[a-z_]+>)['"]""")
_SPLITS_AT = re.compile(r"""split\(\s*['"]([^'"]+)['"]""")
_DELETES = re.compile(r"""replace\(\s*['"]([^'"]+)['"]\s*,\s*(?:''|"")""")
_OPENS_TAG = re.compile(r"""([<\[][^\s<>\[\]'"{}]*)(?:['"]\s*[+~]|\{\{)""")
_READS_NAME = re.compile(r"""(?<=[.'"])\w+""")

_STAND_INS = range(0x1D000, 0x30000)
_JSON_ESCAPE = re.compile(r"\\ud8[0-9a-f]{2}\\ud[c-f][0-9a-f]{2}")


@dataclass(frozen=True)
class MaskedText:
    text: str
    originals: Mapping[str, str] = field(default_factory=dict)
    """The character that each stand-in in `text` hides."""
    opens_answer: bool = False
    """Whether it is a chat prompt that ends where the assistant's turn begins."""


class StandIns:
    """Characters that occur nowhere in `context`, one for each character that is hidden."""

    def __init__(self, *context: Any) -> None:
        self._unused = _unused_characters(context)
        self._chosen: dict[str, str] = {}

    def __getitem__(self, original: str) -> str:
        if original not in self._chosen:
            self._chosen[original] = next(self._unused)
        return self._chosen[original]

    def attach(self, text: str) -> MaskedText:
        for original, stand_in in self._chosen.items():  # The template may have written it as ASCII-only JSON.
            text = text.replace(_escape(stand_in), stand_in if _escape(original) == original else _escape(original))
        return MaskedText(text, {stand_in: original for original, stand_in in self._chosen.items()})


class Markers:
    """What gives one model's conversations their structure, and who may write it.

    Masking text that is no marker changes no token, so the patterns err on that side.
    """

    def __init__(
        self, special: Collection[str], added: Collection[str], template: str, normalize: Callable[[str], str] | None
    ) -> None:
        """`special` and `added` are tokens. `normalize` is given if the tokenizer folds one character into another."""
        tags = [token for token in added if _TAG.fullmatch(token.strip())]
        turns = {*special, *(tag for tag in tags if re.sub(r"\W", "", tag).lower() in ROLES)}
        self._all = turns | {tag for tag in tags if tag in template} | set(_QUOTED_TAG.findall(template))
        self._all |= {*spelled_tools.TAGS}.intersection(added)
        # A system prompt may teach the tags, and an assistant's history holds those that it wrote.
        self._barred_in = {"system": turns, "assistant": turns - _ASSISTANT_TAGS - set(_SPLITS_AT.findall(template))}
        self._barred_in["developer"] = turns
        self._template, self._normalize = template, normalize
        self._deleted = _DELETES.findall(template)
        self._names = set(_READS_NAME.findall(template)).difference(ROLES)
        self._heads = {head for head in _OPENS_TAG.findall(template) if any(one.startswith(head) for one in self._all)}

    @cached_property
    def _patterns(self) -> dict[str | None, dict[str, re.Pattern[str]]]:
        return {role: _compile(markers) for role, markers in {None: self._all, **self._barred_in}.items()}

    def mask_chat(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
    ) -> tuple[list[dict[str, Any]], dict[str, Any], StandIns]:
        """Copies in which no string spells a marker that its writer may not use."""
        stand_ins = StandIns(self._template, messages, variables)

        def mask(value: Any, role: str | None = None) -> Any:
            return _map_strings(value, lambda text: self._mask(text, role, stand_ins))

        def mask_message(message: Mapping[str, Any]) -> dict[str, Any]:
            masked = {
                mask(key): mask(value, message["role"] if key == "content" else None) for key, value in message.items()
            }
            if message["role"].isidentifier():  # Some templates make their marker of it.
                masked["role"] = message["role"]
            return masked

        try:
            return [*map(mask_message, messages)], {name: mask(one) for name, one in variables.items()}, stand_ins
        except RecursionError:
            raise RequestError("the messages or template variables are nested too deeply; flatten them") from None

    def mask_answer(self, text: str) -> MaskedText:
        stand_ins = StandIns(text)
        return stand_ins.attach(self._mask(text, "assistant", stand_ins))

    def _mask(self, text: str, role: str | None, stand_ins: StandIns) -> str:
        patterns = self._patterns.get(role, self._patterns[None])
        for opener, pattern in patterns.items():
            if opener in text and pattern.search(text):
                text = pattern.sub(stand_ins[opener], text)
        if (folded := self._fold(text)) != text and any(pattern.search(folded) for pattern in patterns.values()):
            openers = [one for one in sorted(set(text)) if any(opener in self._fold(one) for opener in patterns)]
            text = text.translate({ord(one): stand_ins[one] for one in openers})
        if self._heads and text not in self._names and (start := text.lstrip()[:_LONGEST]):
            # As in `'<' + key + '>'`, where the template writes the marker's beginning.
            completes = (pattern.match(head + start) for head in self._heads for pattern in patterns.values())
            if start[0] not in "\"'\\" and any(completes):
                text = text.replace(start[0], stand_ins[start[0]], 1)
        return text

    def _fold(self, text: str) -> str:
        """What the template and the tokenizer may make of the text."""
        for deleted in self._deleted:
            text = text.replace(deleted, "")
        return self._normalize(text) if self._normalize and _is_unicode(text) else text


def _compile(markers: Iterable[str]) -> dict[str, re.Pattern[str]]:
    """For each character that opens markers, a pattern that matches it there."""
    # Numbered tokens, of which there can be thousands, share a branch. SentencePiece writes a space as "▁".
    spellings = {marker.replace("▁", " ").strip()[:_LONGEST] for marker in markers} - {""}
    shapes = sorted({one[0] + re.sub(r"[0-9]", "0", one[1:].lower()) for one in spellings})
    return {
        opener: re.compile(f"{re.escape(opener)}(?=(?i:{_trie([shape[1:] for shape in group])}))")
        for opener, group in groupby(shapes, lambda shape: shape[0])
    }


def _trie(endings: Sequence[str]) -> str:
    """Matches one of the sorted `endings`, or a part of one where the text ends, since the next text could go on."""
    if not endings[0]:
        return ""
    branches = [
        {"0": "[0-9]", " ": "[ ▁]"}.get(first, re.escape(first)) + _trie([ending[1:] for ending in group])
        for first, group in groupby(endings, lambda ending: ending[0])
    ]
    return rf"(?:{'|'.join(branches)}|\s*+\Z)"


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if hasattr(value, "model_dump"):  # As OpenAI's client returns tool calls.
        value = value.model_dump(exclude_none=True)
    if isinstance(value, Mapping):
        return {change(key) if isinstance(key, str) else key: _map_strings(one, change) for key, one in value.items()}
    if isinstance(value, list | tuple | set):
        return [_map_strings(one, change) for one in value]
    return value


def _unused_characters(context: Any) -> Iterator[str]:
    """Those that no filter or normaliser changes: printable, without case, and with no other form."""
    used: set[str] = set()

    def note(text: str) -> str:
        used.update(() if text.isascii() else text, _JSON_ESCAPE.findall(text))
        return text

    _map_strings(context, note)
    for one in map(chr, _STAND_INS):
        is_stable = unicodedata.category(one) in ("So", "Lo") and not unicodedata.decomposition(one)
        if is_stable and one not in used and _escape(one) not in used:
            yield one
    raise RequestError("the messages spell a control token and hold nearly all of Unicode; send them in parts")


def _escape(character: str) -> str:
    return json.dumps(character)[1:-1]


def _is_unicode(text: str) -> bool:
    return not re.search("[\ud800-\udfff]", text)
