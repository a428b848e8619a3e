"""Turns a conversation into a prompt, with the model's own template and as transformers would."""

import os
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from sooner.data.lines import read_lines
from sooner.errors import ModelError, OptionError, RequestError, one_line, suggest
from sooner.finding.folder import read_optional_json
from sooner.text import sandbox

ROLES = ("system", "user", "assistant", "tool", "developer")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class RefusedError(RequestError):
    """The template does not take a conversation."""


class Opening(NamedTuple):
    """What a model puts before every conversation."""

    system: str = ""
    """Unless the conversation begins with its own."""
    messages: Sequence[Mapping[str, Any]] = ()

    def before(self, messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        if messages[0]["role"] in ("system", "developer"):
            return [messages[0], *self.messages, *messages[1:]]
        return [*[{"role": "system", "content": self.system}] * bool(self.system), *self.messages, *messages]


class ChatTemplate:
    """A model's templates by name, and the special tokens that they may mention."""

    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        self._sources = sources
        self._special_tokens = special_tokens

    @classmethod
    def from_folder(cls, folder: Path, config: Mapping[str, Any], special_tokens: Mapping[str, str]) -> Self | None:
        """None for a model without a template. `config` is the content of tokenizer_config.json."""
        sources = _read_template_files(folder) or _read_stored_templates(folder, config)
        return cls(sources, special_tokens) if sources else None

    @property
    def source(self) -> str:
        """Of all its templates, for searching."""
        return "\n".join(self._sources.values())

    def check(self, messages: Any) -> list[dict[str, Any]]:
        """Copies whose content is plain text."""
        if not isinstance(messages, list | tuple) or not messages:
            raise RequestError("messages must be a non-empty list, such as [{'role': 'user', 'content': 'Hello'}]")
        source = self.source
        return [_check_message(f"message {number}", message, source) for number, message in enumerate(messages, 1)]

    def render(self, messages: Any, /, **variables: Any) -> str:
        """`variables` reach the template: `tools`, `add_generation_prompt`, `enable_thinking` and the like.

        With `continue_final_message`, the prompt ends where the last message's text does.
        """
        return self.render_checked(self.check(messages), variables)

    def render_checked(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        name = "tool_use" if variables.get("tools") is not None and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise RequestError(
                f"none of the model's chat templates ({', '.join(self._sources)}) is the default; send text"
            )
        source, checked, variables = self._sources[name], list(messages), dict(variables)
        end_mark = f"SoonerContinuesHere{secrets.randbits(64)}"  # No message can hold it.
        defaults = {**self._special_tokens, "tools": None, "documents": None, "add_generation_prompt": True}
        if continues := variables.pop("continue_final_message", False):
            checked[-1] = {**checked[-1], "content": f"{checked[-1]['content']}{end_mark} "}
            variables["add_generation_prompt"] = False
        try:
            prompt = sandbox.render(source, defaults | variables | {"messages": checked})
        except sandbox.TemplateFaultError as fault:
            kind = RefusedError if isinstance(fault, sandbox.TemplateRefusalError) else RequestError
            raise kind(f"the model's chat template {one_line(fault)}") from fault
        if not continues:
            return prompt
        before, mark, after = prompt.rpartition(end_mark)
        if not mark:
            raise RequestError("the chat template leaves the last message out; drop continue_final_message")
        return before if after.startswith(" ") else before.rstrip()  # The template trims its messages.


def with_reasoning(message: Mapping[str, Any], reasoning: Any) -> dict[str, Any]:
    """Under each name by which templates read it."""
    return {**message, **dict.fromkeys(REASONING_KEYS, reasoning)}


def read_template_option(option: str | os.PathLike[str]) -> str:
    """The Jinja source that the option is, or that the file of that name holds."""
    if isinstance(option, str) and ("{{" in option or "{%" in option):
        source = option
    else:
        source = "".join(line for _, line in read_lines(os.path.expanduser(option)))
    try:
        sandbox.compile_template(source)
    except sandbox.TemplateFaultError as fault:
        raise OptionError(f"chat template {one_line(fault)}") from None
    return source


def _read_template_files(folder: Path) -> dict[str, str]:
    paths = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (default := folder / "chat_template.jinja").exists():
        paths.setdefault("default", default)
    try:
        return {name: path.read_text(encoding="utf-8-sig") for name, path in paths.items()}
    except (OSError, UnicodeError) as error:
        raise ModelError(f"cannot read the chat template in {folder} ({one_line(error)}); save it as UTF-8") from None


def _read_stored_templates(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    stored = config.get("chat_template") or read_optional_json(folder / "chat_template.json").get("chat_template") or {}
    if isinstance(stored, str):
        return {"default": stored}
    if isinstance(stored, list) and all(isinstance(entry, dict) for entry in stored):
        stored = {str(entry.get("name")): entry.get("template") for entry in stored}
    if not isinstance(stored, dict) or not all(isinstance(source, str) for source in stored.values()):
        raise ModelError(f"chat_template in {folder} is neither text nor a list of named templates; correct it")
    return stored


def _check_message(where: str, message: Any, source: str) -> dict[str, Any]:
    if hasattr(message, "model_dump"):  # As OpenAI's client returns them.
        message = message.model_dump(exclude_none=True)
    if not isinstance(message, Mapping) or not isinstance(role := message.get("role"), str):
        raise RequestError(f"{where} has no role; write it as {{'role': 'user', 'content': 'Hello'}}")
    # Many templates would print a mistyped role, or drop its message, without complaint.
    if role not in ROLES and not _names(source, role):
        raise RequestError(f"{where} has the unknown role {role!r}; {suggest(role.lower(), ROLES)}")
    reasoning = next((message[key] for key in REASONING_KEYS if message.get(key) is not None), None)
    checked = dict(message) if reasoning is None else with_reasoning(message, reasoning)
    if role == "developer" and not _names(source, role):  # OpenAI's newer name for it
        checked["role"] = "system"
    content = message.get("content")
    if isinstance(content, list | tuple):
        checked["content"] = "\n".join(_text_of_part(where, part) for part in content)
    elif content is None and (role in ("assistant", "tool") or message.get("tool_calls")):
        checked["content"] = ""
    elif not isinstance(content, str):
        raise RequestError(f"the content of {where} must be text or a list of text parts, not {type(content).__name__}")
    return checked


def _names(source: str, role: str) -> bool:
    return f"'{role}'" in source or f'"{role}"' in source


def _text_of_part(where: str, part: Any) -> str:
    if isinstance(part, Mapping) and part.get("type", "text") == "text" and isinstance(text := part.get("text"), str):
        return text
    raise RequestError(f"{where} has a part that is not text; send only parts like {{'type': 'text', 'text': 'Hello'}}")
