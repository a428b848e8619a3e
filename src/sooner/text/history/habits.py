"""What a template can take, found by rendering small conversations. Each is rendered once, when it first matters."""

from typing import Any, NamedTuple

from sooner.text.chat_template import ChatTemplate, RefusedError, with_reasoning
from sooner.text.formats.call import ID_LENGTH

Message = dict[str, Any]

_ROLES = {"s": "system", "d": "developer", "u": "user", "t": "tool"}
_TOOL_NAME = "probetool"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
_TOOL = {"type": "function", "function": {"name": _TOOL_NAME, "description": _TOOL_NAME, "parameters": _PARAMETERS}}


class Probe(NamedTuple):
    shape: str
    """A letter for each message: system, developer, user, tool or assistant, and as a capital if it is empty.

    An assistant's message may also be `c` (a call), `2` (two), `r` (a remark and a call), or `b` (reasoning too).
    A full stop ends a conversation to which no answer is due.
    """
    arguments: type = dict
    id_length: int = ID_LENGTH
    blank: tuple[str, bool] | None = None
    """A key of the assistant's messages that holds nothing, and whether as None."""
    has_blocks: bool = False
    """Whether the reasoning is a block of the content."""

    def write(self) -> tuple[list[Message], list[str]]:
        """The messages, and the words in them that a prompt has to show."""
        messages: list[Message] = []
        words: list[str] = []
        unanswered: list[Message] = []

        def word() -> str:
            words.append(f"probe{len(words)}x")
            return words[-1]

        def call() -> Message:
            name, value = word(), word()
            forms: dict[type, Any] = {dict: {"key": value}, list: [value], str: f'{{"key": "{value}"}}'}
            call_id = f"call{len(words)}".ljust(self.id_length, "z") if self.id_length else None
            unanswered.append({"name": name, "tool_call_id": call_id})
            return {"id": call_id, "type": "function", "function": {"name": name, "arguments": forms[self.arguments]}}

        for letter in self.shape.rstrip("."):
            role = _ROLES.get(letter.lower(), "assistant")
            message: Message = {"role": role, "content": word() if letter in "sdutarb" else ""}
            if letter in "c2rb":
                message["tool_calls"] = [call() for _ in range(1 + (letter == "2"))]
            if letter == "b" and self.has_blocks:
                message["content"] = blocks("probethought", message["content"])
            elif letter == "b":
                message = with_reasoning(message, "probethought")
            if role == "tool":
                message |= unanswered.pop(0) if unanswered else {"name": "probe", "tool_call_id": "z" * ID_LENGTH}
            if role == "assistant" and self.blank:
                message[self.blank[0]] = None if self.blank[1] else []
            messages.append(message)
        return messages, words


class Habits:
    """Of one template, when it is given tools or when it is not."""

    def __init__(self, template: ChatTemplate, *, has_tools: bool) -> None:
        self._template, self._tools = template, [_TOOL] if has_tools else None
        self._seen: dict[Probe, tuple[str | None, bool]] = {}

    def fails(self, shape: str, **details: Any) -> bool:
        """Whether it refuses such a conversation or drops some of it, though it does show a lone user's message."""
        prompt, is_whole = self._try(self._probe(shape, **details))
        if is_whole and self._tools and _TOOL_NAME not in (prompt or ""):
            return not self.drops_tools("u")
        return not is_whole and self._try(Probe("u"))[1]

    def prompt(self, shape: str, **details: Any) -> str | None:
        """None if it is refused."""
        return self._try(self._probe(shape, **details))[0]

    def drops_tools(self, shape: str) -> bool:
        prompt, is_whole = self._try(Probe(shape))
        return is_whole and _TOOL_NAME not in (prompt or "")

    def shows_ids_of_results(self) -> bool:
        return "call5zzzz" in (self.prompt("u2tt") or "").partition("probe4x")[2].partition("probe6x")[0]

    def puts_remarks_after_results(self) -> bool:
        """Such a template takes the text beside a call for the end of the turn."""
        return "probe1x" in (self.prompt("urt") or "").partition("probe4x")[2]

    def reads_reasoning_as_blocks(self, opening: str) -> bool:
        is_read = "probethought" in (self.prompt("ubt") or "")
        return not is_read and f"{opening}probethought" in (self.prompt("ubt", has_blocks=True) or "")

    @property
    def wants_text_arguments(self) -> bool:
        return not self._try(Probe("uct"))[1] and self._try(Probe("uct", str))[1]

    def _probe(self, shape: str, **details: Any) -> Probe:
        """It ends where an answer is due, and has calls in a form that the template takes."""
        shape += "t" if shape[-1] in "crb" else "u" if shape[-1] in "aA" else ""
        has_calls = any(letter in shape for letter in "c2rb")
        return Probe(shape, **{"arguments": str if has_calls and self.wants_text_arguments else dict, **details})

    def _try(self, probe: Probe) -> tuple[str | None, bool]:
        """Any fault but a refusal may pass, so it is raised and not remembered."""
        if probe not in self._seen:
            messages, words = probe.write()
            try:
                prompt = self._template.render_checked(
                    messages, {"tools": self._tools, "add_generation_prompt": not probe.shape.endswith(".")}
                )
            except RefusedError:
                self._seen[probe] = None, False
            else:
                self._seen[probe] = prompt, all(word in prompt.lower() for word in words)
        return self._seen[probe]


def blocks(reasoning: str, text: str) -> list[Message]:
    return [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": text}]
