"""Qwen3.5, Qwen3-Coder, Nemotron 3 and Step 3.5. Seed-OSS has other outer tags."""

from sooner.text.formats.arguments import Tagged
from sooner.text.formats.call import NamedCall
from sooner.text.formats.calls import Calls
from sooner.text.formats.reasoning import between
from sooner.text.formats.values import PYTHON


def _calls(opening: str, closing: str, padding: str) -> Calls:
    arguments = Tagged("<parameter=", ">", "</parameter>", ("</function>",), padding=padding, gap="\n", words=PYTHON)
    return Calls(
        opening=opening,
        before="\n",
        call=NamedCall(
            before_name="<function=", before_arguments=">\n", arguments=arguments, after_arguments="</function>"
        ),
        after=f"\n{closing}",
        between="\n",
        markers=(opening, closing, "</function>", "</parameter>"),
    )


CALLS = _calls("<tool_call>", "</tool_call>", "\n")
SEED_CALLS = _calls("<seed:tool_call>", "</seed:tool_call>", "")
SEED_THINKING = between("<seed:think>", "</seed:think>")
