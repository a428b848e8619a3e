"""How what the user wrote becomes a prompt and its options."""

from dataclasses import dataclass
from typing import Any

from sooner.data.record import Record
from sooner.errors import OptionError

Messages = list[dict[str, Any]]
Prompt = str | list[int] | Messages


@dataclass(frozen=True)
class Framing:
    is_chat: bool
    """Whether a text is the user's turn in a conversation, or is continued as it is."""
    system: str | None = None

    def frame(self, prompt: Prompt) -> Prompt:
        if self.is_chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        return self.with_system(messages) if (messages := as_messages(prompt)) else prompt

    def frame_record(self, record: Record) -> Prompt:
        if record.messages or "system" not in record.options:
            return (record.is_raw and record.prompt) or self.frame(record.messages or record.prompt or "")
        if not isinstance(system := record.options["system"], str):
            raise OptionError(f"'system' must be text, not {type(system).__name__}")
        return Framing(is_chat=True, system=system).frame(record.prompt or "")

    def with_system(self, messages: Messages) -> Messages:
        """A conversation's own system message prevails."""
        if self.system is None or messages[0]["role"] == "system":
            return messages
        return [{"role": "system", "content": self.system}, *messages]


def as_messages(prompt: Any) -> Messages | None:
    return prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict) else None


def assistant_turns(messages: Messages) -> list[tuple[Messages, str | None]]:
    """Each one's history, and its text if it has one."""
    return [
        (messages[:index], content if isinstance(content := message.get("content"), str) else None)
        for index, message in enumerate(messages)
        if index and message["role"] == "assistant"
    ]
