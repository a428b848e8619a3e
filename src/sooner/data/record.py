"""One entry of a user's file, whichever convention its fields follow."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from sooner.data.template import Template, normalise_key

PROMPT_KEYS = ("prompt", "prompt_token_ids", "messages", "conversations", "conversation", "turns")
_QUESTION_KEYS = ("instruction", "question", "text")
"""They count only where no key above is present."""
PROMPT_COLUMNS = frozenset(PROMPT_KEYS + _QUESTION_KEYS)

_RESPONSE_KEYS = ("response", "completion")
_BATCH_URLS = ("/v1/chat/completions", "/v1/completions")
_SHAREGPT_ROLES = {"human": "user", **dict.fromkeys(("gpt", "chatgpt", "bard", "bing"), "assistant")}


@dataclass(frozen=True, kw_only=True)
class Record:
    """Exactly one of `prompt`, `messages` and `error` is set."""

    line: int
    """Where the entry begins, from 1. Entries of a JSON array may share a line."""
    id: str | int | None = None
    category: str | None = None
    prompt: str | list[int] | None = None
    is_raw: bool = False
    """Whether the entry itself asks that its text be continued as it is."""
    messages: list[dict[str, Any]] | None = None
    turns: list[str] | None = None
    """User texts to send one after another. `messages` then holds the first."""
    response: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """The other keys, in lower case: `max_tokens`, say, or the file's own notes."""
    columns: dict[str, Any] = field(default_factory=dict, compare=False)
    """Every key and value, as the file has it."""
    error: str | None = None
    """Names the file, the line and the cause."""


def is_message(item: Any) -> bool:
    keys = {normalise_key(key) for key in item} if isinstance(item, dict) else set()
    return bool(keys & {"role", "from"}) and keys.isdisjoint(PROMPT_KEYS)


def make_record(source: str, line: int, entry: Any, template: Template | None = None) -> Record:
    """`entry` is a JSON value, a row's cells by column, or the ValueError that reading one met."""
    labels: dict[str, Any] = {}
    try:
        if isinstance(entry, ValueError):
            raise entry
        if not isinstance(entry := {"prompt": entry} if isinstance(entry, str | list) else entry, dict):
            raise ValueError(f'{entry!r} is not a prompt; write it as {{"prompt": "..."}}')
        labels["columns"], given = entry, _normalise_keys(entry)
        if "custom_id" in given and isinstance(body := given.get("body"), dict):  # OpenAI's batch format
            labels["columns"] = {"custom_id": given["custom_id"], **body}
            if (url := given.get("url", _BATCH_URLS[0])) not in _BATCH_URLS:
                raise ValueError(f"{url!r} cannot be answered; use {' or '.join(_BATCH_URLS)}")
            labels["is_raw"], given = url == _BATCH_URLS[1], {"id": given["custom_id"], **_normalise_keys(body)}
        fields = {key: value for key, value in given.items() if value is not None}
        labels["id"], category = _take_label(fields, "id"), _take_label(fields, "category")
        labels["category"] = None if category is None else str(category)
        if template:
            spent = (*PROMPT_KEYS, *_RESPONSE_KEYS, *template.names)
            fields = {key: value for key, value in fields.items() if key not in spent}
            fields["prompt"] = template.fill(given)
        elif given.keys().isdisjoint(PROMPT_KEYS):
            _make_prompt_of_question(fields, [key for key in _QUESTION_KEYS if key in given])
        elif fields.keys().isdisjoint(PROMPT_KEYS):  # An empty cell
            fields[next(key for key in PROMPT_KEYS if key in given)] = ""
        return Record(line=line, **labels, **_take_prompt(fields), response=_take_response(fields), options=fields)
    except ValueError as error:
        return Record(line=line, **labels, error=f"{source}, line {line}: {error}")


def _make_prompt_of_question(fields: dict[str, Any], keys: list[str]) -> None:
    """As in Alpaca's and Dolly's data, what an instruction is about follows it after an empty line."""
    if not keys:
        return
    if not isinstance(question := fields.pop(keys[0], ""), str) or not question:
        raise ValueError(f"{keys[0]!r} is empty or not text; fill it in or remove the entry")
    for other in keys[1:]:
        if question not in str(fields.get(other, question)):  # Some data sets repeat the whole exchange as `text`.
            raise ValueError(f"both {keys[0]!r} and {other!r} could be the prompt; keep one, or use --template")
    parts = [question, *(fields.pop(key, "") for key in ("input", "context"))]
    if not all(isinstance(part, str) for part in parts):
        raise ValueError("'input' and 'context' must be text; correct them, or use --template")
    fields["prompt"] = "\n\n".join(filter(None, parts))
    if isinstance(answer := fields.get("output", fields.get("answer")), str) and "completion" not in fields:
        fields.setdefault("response", answer)


def _normalise_keys(entry: Mapping[str, Any]) -> dict[str, Any]:
    normalised: dict[str, Any] = {}
    for key, value in entry.items():
        if (name := normalise_key(key)) in normalised:
            raise ValueError(f"{name!r} is given twice; keep one")
        normalised[name] = value
    return normalised


def _take_label(fields: dict[str, Any], key: str) -> str | int | None:
    label = fields.pop(key, None)
    return label if label is None or type(label) is int else str(label).strip()


def _take_response(fields: dict[str, Any]) -> str | None:
    key = next((key for key in _RESPONSE_KEYS if key in fields), None)
    response = None if key is None else fields.pop(key)
    if not isinstance(response, str | None):
        raise ValueError(f"{key!r} must be text, not {type(response).__name__}")
    return response


def _take_prompt(fields: dict[str, Any]) -> dict[str, Any]:
    given = {key: fields.pop(key) for key in PROMPT_KEYS if key in fields}
    if not given:
        found = f" among {', '.join(map(repr, list(fields)[:8]))}" if fields else ""
        raise ValueError(f"there is no prompt{found}; give 'prompt' or 'messages', or use --template")
    key, value = given.popitem()
    content = _parse_prompt(key, value)
    # Some data sets repeat a conversation's opening as its prompt.
    texts = [message.get("content") for message in content.get("messages", ())]
    for other, repeated in given.items():
        if repeated not in texts:
            raise ValueError(f"both {other!r} and {key!r} are given; keep one")
    if (alias := fields.pop("system_prompt", None)) and fields.setdefault("system", alias) != alias:
        raise ValueError("both 'system' and 'system_prompt' are given; keep one")
    if "messages" in content and (system := fields.pop("system", None)):
        if content["messages"][0]["role"] == "system":
            raise ValueError("both 'system' and a system message are given; keep one")
        content["messages"].insert(0, {"role": "system", "content": system})
    return content


def _parse_prompt(key: str, value: Any) -> dict[str, Any]:
    if key != "prompt" and isinstance(value, str) and value.lstrip().startswith("["):  # A list in a table's cell
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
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
    elif not isinstance(content, str) and (content or not (message.get("tool_calls") or message.get("refusal"))):
        raise ValueError(f"message {number} has no text; put it in 'content'")
    role = role.strip().lower()
    return {"role": _SHAREGPT_ROLES.get(role, role), "content": content, **message}
