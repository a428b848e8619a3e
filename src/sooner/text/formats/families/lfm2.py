"""LFM2, which writes a list of calls in Python."""

from sooner.text.formats.arguments import Listed
from sooner.text.formats.call import NamedCall
from sooner.text.formats.calls import Calls
from sooner.text.formats.values import PYTHON

CALLS = Calls(
    opening="<|tool_call_start|>",
    before="[",
    call=NamedCall(arguments=Listed(PYTHON, are_keywords=True)),
    within=", ",
    after="]<|tool_call_end|>",
    markers=("<|tool_call_start|>", "<|tool_call_end|>"),
)
