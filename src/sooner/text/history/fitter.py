"""From a conversation to its prompt. One that the template renders whole is not changed."""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from sooner.text.chat_template import REASONING_KEYS, ChatTemplate, RefusedError, with_reasoning
from sooner.text.events import Answer
from sooner.text.formats.chat_format import ChatFormat
from sooner.text.formats.cursor import Cursor, run_whole
from sooner.text.formats.families import hermes
from sooner.text.formats.marks import Marks
from sooner.text.formats.schemas import Schema
from sooner.text.formats.scribe import Scribe
from sooner.text.history.habits import Habits, Message, blocks
from sooner.text.history.past_calls import check_calls, match_results, one_call_each, remark_as_reasoning
from sooner.text.history.tool_shapes import restatements
from sooner.text.history.turns import INSTRUCTING, fit_turns
from sooner.text.markers import Markers
from sooner.text.spelled_tools import as_object, function_of, spell_calls, spell_out_tools
from sooner.text.substitutes import MaskedText, mended


class Fitter:
    def __init__(self, template: ChatTemplate, form: ChatFormat, markers: Markers) -> None:
        self._template, self._format, self._markers = template, form, markers
        self._habits = {has_tools: Habits(template, has_tools=has_tools) for has_tools in (False, True)}

    def prompt(
        self, checked: Sequence[Mapping[str, Any]], variables: Mapping[str, Any], *, spell_tools: bool
    ) -> MaskedText:
        variables = mended(variables)
        tools, continues = variables.get("tools"), bool(variables.get("continue_final_message"))
        messages: list[Message] = mended(checked)
        check_calls(messages)
        ended = len(messages) - continues
        messages[:ended] = map(self._taken_apart, messages[:ended])
        spell_tools = spell_tools or self._drops(tools, messages[0])
        habits = self._habits[tools is not None and not spell_tools]
        spells_calls = spell_tools or (any(one.get("tool_calls") for one in messages) and _drops_calls(habits))
        # Arguments are parsed before they are masked, since an escape may hide a marker.
        messages = match_results(messages, None if spells_calls else habits)
        if spells_calls and self._format.calls is not hermes.CALLS:  # Other formats can only write objects.
            for function in (function_of(call) for one in messages for call in one.get("tool_calls") or ()):
                function["arguments"] = as_object(function.get("arguments"))
        messages, masked_variables, substitutes = self._markers.mask_chat(messages, variables)
        messages = self._template.check(messages)  # A role that spelled a marker is now unknown.
        if spell_tools:
            messages = spell_out_tools(messages, masked_variables.pop("tools", None) or (), self._format.calls)
        elif spells_calls:
            messages = [spell_calls(message, self._format.calls) for message in messages]
        messages = fit_turns([_without_blanks(message, habits) for message in messages], habits, continues=continues)
        if any(len(one.get("tool_calls") or ()) > 1 for one in messages) and habits.fails("u2tt"):
            messages = one_call_each(messages)
        remarks = _Remarks(self._format, habits)
        ended = len(messages) - continues
        messages[:ended] = [self._with_blocks(part, habits) for one in messages[:ended] for part in remarks.fit(one)]
        return substitutes.attach(remarks.restore(self._render(messages, masked_variables)))

    def _render(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        others = restatements(variables.get("tools"))
        while True:
            try:
                return self._template.render_checked(messages, variables)
            except RefusedError:
                if (tools := next(others, None)) is None:
                    raise
                variables = {**variables, "tools": tools}

    def _drops(self, tools: Any, first: Message) -> bool:
        are_functions = tools and isinstance(tools, list | tuple) and all(map(function_of, tools))
        return bool(are_functions) and self._habits[True].drops_tools("su" if first["role"] in INSTRUCTING else "u")

    def _taken_apart(self, message: Message) -> Message:
        """An answer that is sent back as it was written, in a format whose markers also frame the turns."""
        thinking, content = self._format.thinking, message["content"]
        if message["role"] != "assistant" or not self._format.frames_turns or not thinking:
            return message
        if not content.startswith((thinking.markers[0], " to=")):
            return message
        marks = Marks({})
        scribe = Scribe(marks, {"": Schema({})})
        run_whole(self._format.read(Cursor(marks, content), scribe, is_reasoning=False))
        answer = Answer.of(scribe.events)
        calls = [
            {"type": "function", "function": {"name": call.name, "arguments": as_object(call.arguments)}}
            for call in answer.calls
        ]
        message = message | {"content": answer.content}
        message |= {"tool_calls": calls} if calls and not message.get("tool_calls") else {}
        return with_reasoning(message, answer.reasoning) if answer.reasoning else message

    def _with_blocks(self, message: Message, habits: Habits) -> Message:
        thinking, reasoning = self._format.thinking, message.get("reasoning")
        has_reasoned = message["role"] == "assistant" and reasoning
        if has_reasoned and thinking and habits.reads_reasoning_as_blocks(thinking.opening):
            return message | {"content": blocks(str(reasoning), message["content"])}
        return message


class _Remarks:
    """Keeps the text that an assistant wrote with a call, where the template has no place for it."""

    def __init__(self, form: ChatFormat, habits: Habits) -> None:
        self._calls, self._habits = form.calls, habits
        self._mark = f"SoonerRemark{secrets.randbits(64)}_"  # No message can hold it.
        self._held: dict[str, str] = {}

    def fit(self, message: Message) -> list[Message]:
        habits, opening = self._habits, self._calls.opening
        if not (message["content"] and message.get("tool_calls")) or habits.fails("uct"):
            return [message]
        if not habits.fails("urt") and not habits.puts_remarks_after_results():
            return [remark_as_reasoning(message) if message.get("reasoning") and habits.fails("ubt") else message]
        if not opening or opening not in (habits.prompt("uct") or "").partition("probe0x")[2]:
            return [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]
        # The call's name shows where the text belongs. A turn of its own might break a rule on the order of roles.
        function, number = function_of(message["tool_calls"][0]), str(len(self._held))
        function["name"] = f"{self._mark}{number}_{function['name']}"
        self._held[number] = message["content"] + (self._calls.between or "")
        return [message | {"content": ""}]

    def restore(self, prompt: str) -> str:
        parts = re.split(f"{self._mark}([0-9]+)_", prompt) if self._held else [prompt]
        for place in range(1, len(parts), 2):
            before, opening, after = parts[place - 1].rpartition(self._calls.opening)
            parts[place - 1 : place + 1] = before + self._held.pop(parts[place], ""), opening + after
        return "".join(parts)


def _drops_calls(habits: Habits) -> bool:
    return habits.fails("uct") and habits.fails("ucu")


def _without_blanks(message: Message, habits: Habits) -> Message:
    """Some templates take a key for a sign that it holds something."""
    blanks = [key for key in ("tool_calls", *REASONING_KEYS) if message.get(key, "") in (None, [])]
    unwanted = [key for key in blanks if habits.fails("ua", blank=(key, message[key] is None))]
    return {key: value for key, value in message.items() if key not in unwanted}
