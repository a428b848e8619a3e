"""Keeps callers' text from becoming control tokens.

Before the template runs, one character of whatever could spell a marker gives way to a substitute. Neither the template
nor the tokenizer then sees a marker there, and `MaskedEncoder` puts the character back.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

from sooner.errors import RequestError
from sooner.text import spelled_tools
from sooner.text.chat_template import ROLES
from sooner.text.formats.chat_format import ChatFormat
from sooner.text.formats.families import hermes
from sooner.text.formats.reasoning import THINK
from sooner.text.substitutes import MaskedText, Substitutes, map_strings

_ASSISTANT_TAGS = {*THINK.markers, *hermes.CALLS.markers}
_ANSWER = "\0answer"
"""In place of a role, for a text that no template frames."""
_TAG = re.compile(r"[^\w\s].*[^\W\d].*[^\w\s]")
_LONGEST = 48
"""A longer marker is known by this many characters."""
_WINDOW, _OVERLAP = 2**14, 256
"""A pattern holds up all other threads while it runs, so a long text is searched in windows."""

# What a template's source shows it to do.
_QUOTED_TAG = re.compile(r"""['"](</?[a-z_]+>)['"]""")
_SPLITS_AT = re.compile(r"""split\(\s*['"]([^'"]+)['"]""")
_SLICES_CONTENT = re.compile(r"""content['"\]]*\s*(?:\[[^\]]*:|\|\s*truncate)""")
_DELETES = re.compile(r"""replace\(\s*['"]([^'"]+)['"]\s*,\s*(?:''|"")""")
_OPENS_TAG = re.compile(r"""([<\[][^\s<>\[\]'"{}]*)(?:['"]\s*[+~]|\{\{)""")
_READS_NAME = re.compile(r"""(?<=[.'"])\w+""")


class Markers:
    """What gives one model's conversations their structure, and who may write it.

    Masking text that is no marker changes no token, so the patterns err on that side.
    """

    def __init__(
        self,
        special: Collection[str],
        added: Collection[str],
        template: str,
        form: ChatFormat,
        normalize: Callable[[str], str] | None,
    ) -> None:
        """`special` and `added` are tokens. `normalize` is given if the tokenizer folds one character into another."""
        self._tags = tags = [token for token in added if _TAG.fullmatch(token.strip())]
        turns = {*special, *(tag for tag in tags if re.sub(r"\W", "", tag).lower() in ROLES)}
        self._all = turns | {tag for tag in tags if tag in template} | set(_QUOTED_TAG.findall(template))
        self._all |= {*spelled_tools.TAGS, *form.markers}.intersection(added)
        self._separators = sorted(set(_SPLITS_AT.findall(template)))
        in_history = turns - {*_ASSISTANT_TAGS, *self._separators}
        in_answer = in_history.difference(form.markers)
        # A system prompt may teach the tags, and an assistant's history holds those that it wrote.
        self._barred_in: dict[str | None, set[str]] = {
            "system": turns,
            "developer": turns,
            "assistant": in_history if form.frames_turns else in_answer,
            _ANSWER: in_answer,
        }
        self._template, self._normalize = template, normalize
        self._deleted = _DELETES.findall(template)
        self._names = set(_READS_NAME.findall(template)).difference(ROLES, self._all)
        self._heads = {head for head in _OPENS_TAG.findall(template) if any(one.startswith(head) for one in self._all)}

    @cached_property
    def _patterns(self) -> dict[str | None, dict[str, re.Pattern[str]]]:
        barred = {None: self._all, **self._barred_in}
        is_sliced = bool(_SLICES_CONTENT.search(self._template))
        return {role: self._compile(markers, is_sliced=is_sliced) for role, markers in barred.items()}

    @cached_property
    def _head_patterns(self) -> dict[str, re.Pattern[str]]:
        return self._compile(self._all, is_sliced=False)

    def _compile(self, barred: Collection[str], *, is_sliced: bool) -> dict[str, re.Pattern[str]]:
        """For each character that opens markers, a pattern that matches it there.

        Part of a marker counts wherever a piece of text may end, since the next piece could complete it.
        """
        # Numbered tokens, of which there can be thousands, share a branch. SentencePiece writes a space as "▁".
        spellings = {marker.replace("▁", " ").strip()[:_LONGEST] for marker in barred} - {""}
        shapes = sorted({one[0] + re.sub(r"[0-9]", "0", one[1:].lower()) for one in spellings})
        cut = "|".join([r"\s*+\Z", *(rf"\s*{re.escape(separator)}" for separator in self._separators)])
        patterns = {}
        for opener, group in groupby(shapes, lambda shape: shape[0]):
            if is_sliced:  # A piece may end anywhere, so only other tags are spared.
                spared = [tag for tag in self._tags if tag.startswith(opener) and tag not in barred]
                condition = "".join(f"(?!{re.escape(tag[1:])})" for tag in spared)
            else:
                condition = f"(?=(?i:{_trie([shape[1:] for shape in group], cut)}))"
            patterns[opener] = re.compile(re.escape(opener) + condition)
        return patterns

    def mask_chat(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
    ) -> tuple[list[dict[str, Any]], dict[str, Any], Substitutes]:
        """Copies in which no string spells a marker that its writer may not use."""
        substitutes = Substitutes(self._template, messages, variables)

        def mask(value: Any, role: str | None = None) -> Any:
            return map_strings(value, lambda text: self._mask(text, role, substitutes))

        def mask_message(message: Mapping[str, Any]) -> dict[str, Any]:
            masked = {
                mask(key): mask(value, message["role"] if key == "content" else None) for key, value in message.items()
            }
            if message["role"].isidentifier():  # Some templates make their marker of it.
                masked["role"] = message["role"]
            return masked

        try:
            return [*map(mask_message, messages)], {name: mask(one) for name, one in variables.items()}, substitutes
        except RecursionError:
            raise RequestError("the messages or template variables are nested too deeply; flatten them") from None

    def mask_answer(self, text: str) -> MaskedText:
        substitutes = Substitutes(text)
        return substitutes.attach(self._mask(text, _ANSWER, substitutes))

    def _mask(self, text: str, role: str | None, substitutes: Substitutes) -> str:
        if text in self._names:  # The template looks it up, or compares with it.
            return text
        patterns = self._patterns.get(role, self._patterns[None])
        text = _hide(text, patterns, substitutes)
        # A marker that only appears later has no place in the text yet, so whatever could open one is hidden.
        if (folded := self._fold(text)) != text and _hide(folded, patterns, substitutes) != folded:
            openers = [one for one in sorted(set(text)) if any(opener in self._fold(one) for opener in patterns)]
            text = text.translate({ord(one): substitutes[one] for one in openers})
        if self._heads and (start := text.lstrip()[:_LONGEST]):
            # As in `'<' + key + '>'`, where the template writes the marker's beginning.
            completes = (self._head_patterns[head[0]].match(head + start) for head in self._heads)
            if start[0] not in "\"'\\" and any(completes):
                text = text.replace(start[0], substitutes[start[0]], 1)
        return text

    def _fold(self, text: str) -> str:
        """What the template and the tokenizer may make of the text."""
        for deleted in self._deleted:
            text = text.replace(deleted, "")
        return self._normalize(text) if self._normalize and _is_unicode(text) else text


def _hide(text: str, patterns: Mapping[str, re.Pattern[str]], substitutes: Substitutes) -> str:
    windows = []
    for start in range(0, len(text), _WINDOW):
        window = text[start : start + _WINDOW + _OVERLAP]
        for opener, pattern in patterns.items():
            if opener in window and pattern.search(window):
                window = pattern.sub(substitutes[opener], window)
        windows.append(window[:_WINDOW])
    return "".join(windows)


def _trie(endings: Sequence[str], cut: str) -> str:
    """Matches one of the sorted `endings`, or a part of one and then `cut`."""
    if not endings[0]:
        return ""
    branches = [
        {"0": "[0-9]", " ": "[ ▁]"}.get(first, re.escape(first)) + _trie([ending[1:] for ending in group], cut)
        for first, group in groupby(endings, lambda ending: ending[0])
    ]
    return f"(?:{'|'.join(branches)}|{cut})"


def _is_unicode(text: str) -> bool:
    return not re.search("[\ud800-\udfff]", text)
