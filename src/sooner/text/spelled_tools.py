"""Tools for a model whose chat template knows none."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from sooner.text.formats.call import ID_LENGTH
from sooner.text.formats.calls import Calls, WrittenCall
from sooner.text.formats.families import hermes
from sooner.text.json_shape import shape_fault
from sooner.text.substitutes import mended

Message = dict[str, Any]

OPEN, CLOSE = hermes.CALLS.markers
_OPEN_RESULT, _CLOSE_RESULT = "<tool_response>", "</tool_response>"
TAGS = (OPEN, CLOSE, _OPEN_RESULT, _CLOSE_RESULT)

_EXAMPLE = WrittenCall("the_function", {"its_parameter": "a value"}, "a1b2c3d4e")


def spell_out_tools(
    messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], calls: Calls = hermes.CALLS
) -> list[Message]:
    """Tools, calls and results as ordinary text, for a template that would drop them."""
    spelled: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = [spell_calls(message, calls) for message in group]
        if are_results:
            content = "\n".join(spell_result(message["content"]) for message in run)
            others = {key: value for key, value in run[-1].items() if key != "tool_call_id"}
            run = [others | {"role": "user", "content": content}]
        spelled += run
    if tools:
        functions = "\n".join(json.dumps(function_of(tool), ensure_ascii=False, default=str) for tool in tools)
        style = "as JSON in tags" if calls is hermes.CALLS else "like this"
        instructions = (
            f"You can call these functions:\n{functions}\n\n"
            f"To call one, write its name and arguments {style}:\n{calls.write([_EXAMPLE])}"
        )
        system = [spelled.pop(0)["content"]] if spelled and spelled[0]["role"] == "system" else []
        spelled.insert(0, {"role": "system", "content": "\n\n".join([*system, instructions])})
    return spelled


def spell_calls(message: Message, calls: Calls) -> Message:
    """With its calls in its content, as the model writes them."""
    written = [
        WrittenCall(function["name"], function.get("arguments", {}), str(call.get("id") or "")[-ID_LENGTH:])
        for call in message.get("tool_calls") or ()
        for function in [function_of(call)]
    ]
    parts = [message["content"], calls.write(written) if written else ""]
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"content": (calls.between or "").join(filter(None, parts))}


def spell_result(content: str) -> str:
    return f"{_OPEN_RESULT}\n{content}\n{_CLOSE_RESULT}"


def function_of(call: Any) -> Message:
    """Of a call or a tool. Many templates also take one that is not wrapped."""
    function = call.get("function", call) if isinstance(call, dict) else None
    return function if isinstance(function, dict) else {}


def parse_arguments(arguments: Any) -> Any:
    """A call's arguments as templates want them. Text that cannot be parsed stays as it is."""
    if isinstance(arguments, str) and not shape_fault(arguments.encode(errors="replace")):
        with suppress(ValueError):
            return mended(json.loads(arguments or "{}"))
    return arguments


def as_object(arguments: Any) -> Any:
    """Whatever else a broken call has is kept as one argument."""
    parsed = {} if arguments is None else parse_arguments(arguments)
    return parsed if isinstance(parsed, Mapping) else {"arguments": arguments}
