"""Mistral's three forms of a call."""

from sooner.text.formats.call import JsonCall, NamedCall
from sooner.text.formats.calls import Calls
from sooner.text.formats.reasoning import between

_OPENING = "[TOOL_CALLS]"
_MARKERS = (_OPENING, "[CALL_ID]", "[ARGS]")

THINKING = between("[THINK]", "[/THINK]")
CALLS = Calls(opening=_OPENING, call=NamedCall(before_arguments="[ARGS]"), between="", markers=_MARKERS)
CALLS_WITH_IDS = Calls(
    opening=_OPENING, call=NamedCall(before_id="[CALL_ID]", before_arguments="[ARGS]"), between="", markers=_MARKERS
)
LISTED_CALLS = Calls(opening=_OPENING, before="[", call=JsonCall(has_id=True), within=", ", after="]", markers=_MARKERS)
