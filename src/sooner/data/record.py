"""One entry of a user's file, whichever convention its fields follow."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

PROMPT_KEYS = ("prompt", "prompt_token_ids", "messages", "conversations", "conversation", "turns")
RESPONSE_KEYS = ("response", "completion")

_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bard": "assistant",
    "bing": "assistant",
}


@dataclass(frozen=True, kw_only=True)
class Record:
    """Exactly one of `prompt`, `messages` and `error` is set."""

    line: int
    """Where the entry begins, from 1. Entries of a JSON array may share a line."""
    id: str | int | None = None
    category: str | None = None
    prompt: str | list[int] | None = None
    messages: list[dict[str, Any]] | None = None
    turns: list[str] | None = None
    """User texts to send one after another. `messages` then holds the first."""
    response: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """The other keys, in lower case: `max_tokens`, say, or the file's own notes."""
    error: str | None = None
    """Names the file, the line and the cause."""


def normalise_key(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def is_message(item: Any) -> bool:
    keys = {normalise_key(key) for key in item} if isinstance(item, dict) else set()
    return bool(keys & {"role", "from"}) and keys.isdisjoint(PROMPT_KEYS)


def make_record(source: str, line: int, entry: Any) -> Record:
    """`entry` is a JSON value, or the ValueError that reading one met."""
    labels: dict[str, Any] = {}
    try:
        fields = _fields(entry)
        labels["id"] = _take_label(fields, "id")
        category = _take_label(fields, "category")
        labels["category"] = None if category is None else str(category)
        content, response = _take_prompt(fields), _take_response(fields)
        options = {key: _restore_integer(value) for key, value in fields.items()}
        return Record(line=line, **labels, **content, response=response, options=options)
    except ValueError as error:
        return Record(line=line, **labels, error=f"{source}, line {line}: {error}")


def _fields(entry: Any) -> dict[str, Any]:
    if isinstance(entry, ValueError):
        raise entry
    if isinstance(entry, str | list):
        return {"prompt": entry}
    if not isinstance(entry, dict):
        raise ValueError(f'{entry!r} is not a prompt; write it as {{"prompt": "..."}}')
    return {key: value for key, value in _normalise_keys(entry).items() if value is not None}


def _normalise_keys(entry: Mapping[str, Any]) -> dict[str, Any]:
    normalised: dict[str, Any] = {}
    for key, value in entry.items():
        if (name := normalise_key(key)) in normalised:
            raise ValueError(f"{name!r} is given twice; keep one")
        normalised[name] = value
    return normalised


def _restore_integer(value: Any) -> Any:
    """Data frames write 16 as 16.0 in a column that has gaps."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _take_label(fields: dict[str, Any], key: str) -> str | int | None:
    label = fields.pop(key, None)
    return label if label is None or type(label) is int else str(label).strip()


def _take_response(fields: dict[str, Any]) -> str | None:
    key = next((key for key in RESPONSE_KEYS if key in fields), None)
    response = None if key is None else fields.pop(key)
    if not isinstance(response, str | None):
        raise ValueError(f"{key!r} must be text, not {type(response).__name__}")
    return response


def _take_prompt(fields: dict[str, Any]) -> dict[str, Any]:
    given = {key: fields.pop(key) for key in PROMPT_KEYS if key in fields}
    if not given:
        found = f" among {', '.join(map(repr, list(fields)[:8]))}" if fields else ""
        raise ValueError(f"there is no prompt{found}; give 'prompt', 'messages' or 'turns'")
    key, value = given.popitem()
    content = _parse_prompt(key, value)
    # Some data sets repeat a conversation's opening as its prompt.
    texts = [message.get("content") for message in content.get("messages", ())]
    for other, repeated in given.items():
        if repeated not in texts:
            raise ValueError(f"both {other!r} and {key!r} are given; keep one")
    if "messages" in content and (system := fields.pop("system", None)):
        if content["messages"][0]["role"] == "system":
            raise ValueError("both 'system' and a system message are given; keep one")
        content["messages"].insert(0, {"role": "system", "content": system})
    return content


def _parse_prompt(key: str, value: Any) -> dict[str, Any]:
    if value in ("", []):
        raise ValueError(f"{key!r} is empty; fill it in or remove the entry")
    if key == "turns":
        turns = [value] if isinstance(value, str) else value
        if not isinstance(turns, list) or not all(isinstance(turn, str) for turn in turns):
            raise ValueError("'turns' must be a list of texts")
        return {"turns": turns, "messages": [{"role": "user", "content": turns[0]}]}
    if key.startswith("prompt"):
        are_ids = isinstance(value, list) and all(type(token) is int and token >= 0 for token in value)
        if are_ids or (key == "prompt" and isinstance(value, str)):
            return {"prompt": value}
        if not isinstance(value, list) or not is_message(value[0]):
            raise ValueError(f"{key!r} must be {'text, messages or ' if key == 'prompt' else ''}a list of token ids")
    if not isinstance(value, list):
        raise ValueError(f'{key!r} must be a list, such as [{{"role": "user", "content": "..."}}]')
    return {"messages": [_parse_message(number, message) for number, message in enumerate(value, 1)]}


def _parse_message(number: int, stored: Any) -> dict[str, Any]:
    """In OpenAI's form, from that or ShareGPT's."""
    message = _normalise_keys(stored) if isinstance(stored, dict) else {}
    role = message.pop("role", None) or message.pop("from", None)
    if not isinstance(role, str):
        raise ValueError(f'message {number} has no role; write it as {{"role": "user", "content": "..."}}')
    content = message.pop("content" if "content" in message else "value", None)
    if isinstance(content, list):
        content = [_normalise_keys(part) if isinstance(part, dict) else part for part in content]
    elif not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise ValueError(f"message {number} has no text; put it in 'content'")
    role = role.strip().lower()
    return {"role": _SHAREGPT_ROLES.get(role, role), "content": content, **message}
