"""gpt-oss. Its reply is a row of messages, and each one's header says whether it is reasoning, text or a call."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sooner.text.formats.call import NamedCall
from sooner.text.formats.calls import Calls, WrittenCall
from sooner.text.formats.cursor import Cursor, MalformedError, Parse
from sooner.text.formats.lark import ANY_TEXT, Lark, either, spelled
from sooner.text.formats.reasoning import Thinking
from sooner.text.formats.schemas import Schema
from sooner.text.formats.scribe import Scribe

_CHANNEL, _MESSAGE, _END, _CALL = "<|channel|>", "<|message|>", "<|end|>", "<|call|>"
_START = "<|start|>assistant"
_FINAL = f"{_CHANNEL}final{_MESSAGE}"
_TO = " to=functions."
_MARKERS = (_CHANNEL, _MESSAGE, _END, "<|start|>", "<|constrain|>")
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")

NEAREST_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
"""Its template names any effort, and the model knows only low, medium and high."""


@dataclass(frozen=True, kw_only=True)
class AddressedCall(NamedCall):
    def rule(self, lark: Lark, name: str, schema: Schema) -> str:
        """The model names the recipient after the channel, and its template before."""
        headers = [(self.before_name, self.before_arguments), (_TO, f"{_CHANNEL}commentary json{_MESSAGE}")]
        header = either(f"{lark.text(before)} {spelled(name)} {lark.text(after)}" for before, after in headers)
        return f"{header} {self.arguments.rule(lark, schema)}"


@dataclass(frozen=True, kw_only=True)
class Messages(Calls):
    def read(self, cursor: Cursor, scribe: Scribe) -> Parse[None]:
        while (yield from cursor.peek()):
            cursor.start_record()
            parts: list[str] = []
            yield from cursor.takes(_START)
            if (yield from cursor.sees(_CHANNEL, _TO, _TO.lstrip())) and not (
                yield from cursor.until((_MESSAGE,), parts.append)
            ):
                return  # It ended within a header.
            header = cursor.marks.unmark("".join(parts))
            if recipient := _RECIPIENT.search(header):
                yield from self._read_call(cursor, scribe, recipient[1])
                continue
            cursor.end_record()
            scribe.is_reasoning = f"{_CHANNEL}analysis" in header
            prose = scribe.reasoning if scribe.is_reasoning else scribe.text
            if prose.has_begun:
                prose.trim()
                prose.resume()
                prose.write("\n\n")
            yield from cursor.until((_END,), prose.write)

    def write(self, calls: Sequence[WrittenCall]) -> str:
        return f"{_CALL}{_START}".join(self.call.write(*call) for call in calls)

    def rule(self, lark: Lark, calls: Mapping[str, str], *, several: bool, may_be_text: bool = False) -> str:
        """A turn ends with its first call."""
        call, text = either(calls.values()), lark.terminal(ANY_TEXT)
        if not may_be_text:
            return call
        remark = f"{lark.text(f'{_CHANNEL}commentary{_MESSAGE}')} {lark.text_through(_END)} {lark.text(_START)}"
        return f"{self.answer_rule(lark, text)} | ({remark})? {call}"

    def answer_rule(self, lark: Lark, answer: str) -> str:
        return f"{lark.text(_FINAL)} {answer}"

    def _read_call(self, cursor: Cursor, scribe: Scribe, name: str) -> Parse[None]:
        assert isinstance(self.call, NamedCall)
        try:
            if not scribe.tools:
                raise MalformedError
            scribe.name = name
            yield from self.call.arguments.read(cursor, scribe)
            yield from cursor.spaces()
            if not (yield from cursor.takes(_CALL, _END)) and (yield from cursor.peek()):
                raise MalformedError
        except MalformedError:
            scribe.fail_call(cursor.end_record())
            yield from cursor.until((_END,), scribe.text.write)
        else:
            scribe.end_call()


THINKING = Thinking(
    opening=f"{_CHANNEL}analysis{_MESSAGE}",
    closing=_END,
    markers=_MARKERS,
    is_certain=True,
    bridge=_START,
    answer_opening=_FINAL,
)
CALLS = Messages(
    opening="",
    call=AddressedCall(before_name=f"{_CHANNEL}commentary{_TO}", before_arguments=f" <|constrain|>json{_MESSAGE}"),
    markers=(*_MARKERS, _CALL),
    turn_end=_CALL,
)
