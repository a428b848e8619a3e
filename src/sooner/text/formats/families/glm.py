"""GLM-4.5 and 4.6 put each tag on a line of its own, and later ones do not."""

from sooner.text.formats.arguments import Tagged
from sooner.text.formats.call import NamedCall
from sooner.text.formats.calls import Calls


def _calls(gap: str) -> Calls:
    arguments = Tagged("<arg_key>", f"</arg_key>{gap}<arg_value>", "</arg_value>", ("</tool_call>",), gap=gap)
    return Calls(
        opening="<tool_call>",
        call=NamedCall(before_arguments=gap, arguments=arguments),
        after="</tool_call>",
        between=gap,
        markers=("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        turn_end="<|observation|>",
    )


CALLS = _calls("")
CALLS_IN_LINES = _calls("\n")
