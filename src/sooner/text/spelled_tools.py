"""Tools for a model whose chat template knows none."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from sooner.text.formats.families import hermes

Message = dict[str, Any]

OPEN, CLOSE = hermes.CALLS.markers
_OPEN_RESULT, _CLOSE_RESULT = "<tool_response>", "</tool_response>"
TAGS = (OPEN, CLOSE, _OPEN_RESULT, _CLOSE_RESULT)

_INSTRUCTIONS = f"""You can call these functions:
{{functions}}

To call one, write its name and arguments as JSON in tags:
{OPEN}
{{{{"name": "the_function", "arguments": {{{{"its_parameter": "a value"}}}}}}}}
{CLOSE}"""


def spell_out_tools(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Tools, calls and results as ordinary text in the tagged style, for a template that would drop them."""
    spelled: list[Message] = []
    follows_result = False
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            content = f"{_OPEN_RESULT}\n{content}\n{_CLOSE_RESULT}"
            content = f"{spelled.pop()['content']}\n{content}" if follows_result else content
        follows_result = role == "tool"
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
        content = "\n".join([content] * bool(content) + [f"{OPEN}\n{call}\n{CLOSE}" for call in calls])
        others = {key: value for key, value in message.items() if key not in ("tool_calls", "tool_call_id")}
        spelled.append(others | {"role": "user" if role == "tool" else role, "content": content})
    if tools:
        functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        system = [spelled.pop(0)["content"]] if spelled and spelled[0]["role"] == "system" else []
        spelled.insert(
            0, {"role": "system", "content": "\n\n".join([*system, _INSTRUCTIONS.format(functions=functions)])}
        )
    return spelled
