"""The messages of a job, as a chat completion's body gives them, so that every protocol has the same prompt."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

_PACKED = "sooner.1."


def assistant_message(texts: Sequence[str], thoughts: Sequence[str], calls: Sequence[dict[str, Any]]) -> dict[str, Any]:
    reasoning = "\n".join(filter(None, thoughts))
    message = {"role": "assistant", "content": "\n".join(texts)}
    return {
        **({"reasoning_content": reasoning} if reasoning else {}),
        **message,
        **({"tool_calls": calls} if calls else {}),
    }


def past_call(call_id: str, name: str, arguments: str | Mapping[str, Any]) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_message(call_id: str, content: str) -> dict[str, Any]:
    return {"tool_call_id": call_id, "role": "tool", "content": content}


def template_variables(own: Mapping[str, Any], *, continues: bool = False) -> dict[str, Any]:
    return {"add_generation_prompt": not continues, "continue_final_message": continues, **own}


def pack(reasoning: str) -> str:
    """For the opaque fields in which clients bring reasoning back. It is no secret from them, so it is only encoded."""
    return _PACKED + base64.b64encode(reasoning.encode(errors="replace")).decode()


def unpack(packed: str) -> str:
    """Nothing, for what another server wrote."""
    try:
        return base64.b64decode(packed.removeprefix(_PACKED)).decode() if packed.startswith(_PACKED) else ""
    except ValueError:
        return ""
