"""Hermes, Qwen2.5 and Qwen3. A template without tools of its own is taught this format too."""

from sooner.text.formats.call import JsonCall
from sooner.text.formats.calls import Calls

CALLS = Calls(
    opening="<tool_call>",
    before="\n",
    call=JsonCall(),
    after="\n</tool_call>",
    between="\n",
    markers=("<tool_call>", "</tool_call>"),
)
