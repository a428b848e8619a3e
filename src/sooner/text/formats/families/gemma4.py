"""Gemma 4."""

from sooner.text.formats.arguments import Listed
from sooner.text.formats.call import NamedCall
from sooner.text.formats.calls import Calls
from sooner.text.formats.reasoning import Thinking
from sooner.text.formats.values import Notation

_QUOTE = '<|"|>'

THINKING = Thinking(opening="<|channel>thought", closing="<channel|>", markers=("<|channel>", "<channel|>"))
CALLS = Calls(
    opening="<|tool_call>",
    call=NamedCall(before_name="call:", arguments=Listed(Notation(comma=",", colon=":", raw_quote=_QUOTE))),
    after="<tool_call|>",
    between="",
    markers=("<|tool_call>", "<tool_call|>", _QUOTE),
    turn_end="<|tool_response>",
)
