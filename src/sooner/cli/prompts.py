"""How what the user wrote becomes a prompt."""

from dataclasses import dataclass
from typing import Any

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Framing:
    is_chat: bool
    """Whether a text is the user's turn in a conversation, or is continued as it is."""
    system: str | None

    def frame(self, prompt: str | list[int]) -> str | list[int] | Messages:
        if self.is_chat and isinstance(prompt, str):
            return self.with_system([{"role": "user", "content": prompt}])
        return prompt

    def with_system(self, messages: Messages) -> Messages:
        """A conversation's own system message prevails."""
        if self.system is None or messages[0]["role"] == "system":
            return messages
        return [{"role": "system", "content": self.system}, *messages]
