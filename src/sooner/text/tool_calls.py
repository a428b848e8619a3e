"""Finds tool calls in a model's answer, the same way however the text is cut into pieces."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

from sooner.text.reasoning import partial_tag

OPEN, CLOSE = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"
_DECODER = json.JSONDecoder(strict=False)  # Models put real line breaks in strings.


class ToolCall(NamedTuple):
    name: str
    arguments: str
    """JSON."""


class ToolParser(Protocol):
    def push(self, text: str, *, final: bool = False) -> tuple[str, list[ToolCall]]:
        """The content and the calls that are now certain. What only looked like a call comes back as content."""


class TaggedParser:
    """`<tool_call>{"name": ..., "arguments": ...}</tool_call>`, as Hermes and Qwen write.

    Whitespace around calls is dropped.
    """

    def __init__(self, names: Collection[str]) -> None:
        self._held = ""
        self._follows_call = False
        self._searched = 0

    def push(self, text: str, *, final: bool = False) -> tuple[str, list[ToolCall]]:
        self._held += text
        content, calls = "", []
        while True:
            if self._follows_call:
                self._held = self._held.lstrip()
            start = self._held.find(OPEN)
            certain = partial_tag(self._held, OPEN) if start < 0 else len(self._held[:start].rstrip())
            if certain:
                content += self._held[:certain]
                self._held, self._follows_call = self._held[certain:], False
            if start < 0 or (call := self._take_call(start - certain + len(OPEN), final)) is None:
                break
            calls.append(call)
        if final:
            content, self._held = content + self._held, ""
        return content, calls

    def _take_call(self, body: int, final: bool) -> ToolCall | None:
        # A closing tag may also stand inside a string, or be left out at the very end.
        text = self._held + CLOSE * final
        while (end := text.find(CLOSE, max(body, self._searched))) >= 0:
            self._searched = end + 1
            call, rest = _read_call(text[body:end])
            if call and not rest:
                self._held, self._follows_call, self._searched = self._held[end + len(CLOSE) :], True, 0
                return call
        return None


class JsonParser:
    """An answer that is nothing but `{"name": ..., "parameters": ...}`, once or more, as Llama 3 writes."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._held: str | None = ""

    def push(self, text: str, *, final: bool = False) -> tuple[str, list[ToolCall]]:
        if self._held is None:
            return text, []
        self._held = text = self._held + text
        rest = text.lstrip().removeprefix(PYTHON_TAG).lstrip()
        if not final and (rest.startswith("{") or PYTHON_TAG.startswith(rest)):
            return "", []
        self._held = None
        calls = []
        while rest:
            call, rest = _read_call(rest)
            if call is None or call.name not in self._names:
                return text, []
            calls.append(call)
            rest = rest.removeprefix(";").lstrip()
        return "" if calls else text, calls


def _read_call(text: str) -> tuple[ToolCall | None, str]:
    """The call that `text` begins with, and what follows it."""
    text = text.strip()
    try:
        value: Any
        value, end = _DECODER.raw_decode(text)
        arguments = value.get("arguments", value.get("parameters", {}))
        spelled = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    except (ValueError, RecursionError, AttributeError):
        return None, text
    return ToolCall(value["name"], spelled) if isinstance(value.get("name"), str) else None, text[end:].lstrip()
