"""Llama 3, whose call is an answer that begins with a JSON object. No marker has to come before it."""

from collections.abc import Mapping
from dataclasses import dataclass

from sooner.text.formats.call import JsonCall
from sooner.text.formats.calls import Calls
from sooner.text.formats.cursor import Cursor, MalformedError, Parse
from sooner.text.formats.lark import ANY_TEXT, Lark, either
from sooner.text.formats.scribe import Scribe

_TAG = "<|python_tag|>"
_LIKE_A_CALL = r"""/\s*(<\|python_tag\|>|\{\s*["'](name|type|id|parameters|arguments)["'])(?s:.*)/"""


@dataclass(frozen=True, kw_only=True)
class BareCalls(Calls):
    def read(self, cursor: Cursor, scribe: Scribe) -> Parse[None]:
        lead = _TAG
        while scribe.tools:
            cursor.start_record()
            try:
                yield from cursor.finds(lead)
                yield from self.call.read(cursor, scribe, must_be_known=True)
            except MalformedError:
                scribe.fail_call(cursor.end_record())
                break
            scribe.end_call()
            lead = ";"
        yield from cursor.until((), scribe.text.write)

    def rule(self, lark: Lark, calls: Mapping[str, str], *, several: bool, may_be_text: bool = False) -> str:
        """The template takes one call to a message."""
        call = either(calls.values())
        return f"{lark.terminal(f'{ANY_TEXT} & ~{_LIKE_A_CALL}')} | {lark.text(_TAG)}? {call}" if may_be_text else call


CALLS = BareCalls(opening="", call=JsonCall("parameters"), between="; ", markers=(_TAG,), turn_end="<|eom_id|>")
