"""Turns what a parser finds into events."""

import secrets
from collections.abc import Mapping

from sooner.text.events import CallArguments, CallBroken, CallEnd, CallStart, Event, Reasoning, Text
from sooner.text.formats.marks import Marks
from sooner.text.formats.schemas import Schema


class Prose:
    """Text or reasoning. The whitespace between it and a marker is dropped."""

    def __init__(self, events: list[Event], kind: type[Text | Reasoning], marks: Marks, *, holds_space: bool) -> None:
        self._events, self._kind, self._marks, self._holds_space = events, kind, marks, holds_space
        self._space: list[str] = []
        self._drops_space = False
        self.has_begun = False

    def write(self, text: str) -> None:
        text = text.lstrip() if self._drops_space else text
        if words := text.rstrip() if self._holds_space else text:
            self._events.append(self._kind("".join(self._space) + self._marks.unmark(words)))
            self._space, self._drops_space, self.has_begun = [], False, True
        self._space.append(text[len(words) :])

    def trim(self) -> str:
        """At a marker. Returns the whitespace before it."""
        space, self._space, self._drops_space = "".join(self._space), [], True
        return space

    def resume(self) -> None:
        """Whitespace counts again."""
        self._drops_space = False

    def flush(self) -> None:
        if space := self.trim():
            self._events.append(self._kind(space))


class Scribe:
    """A call is announced once its name and the start of its arguments are valid. Until then it may yet be text."""

    def __init__(self, marks: Marks, tools: Mapping[str, Schema], *, shows_reasoning: bool = True) -> None:
        """`tools` has the schema of each one's arguments."""
        self.tools = tools
        self.events: list[Event] = []
        self.text = Prose(self.events, Text, marks, holds_space=bool(tools))
        self.reasoning = Prose(self.events, Reasoning, marks, holds_space=True) if shows_reasoning else self.text
        self.is_reasoning = False
        self.name: str | None = None
        """Of the call under way."""
        self.written_id = ""
        self._marks = marks
        self._held: list[str] | None = []
        self._space_before = ""

    @property
    def schema(self) -> Schema:
        return self.tools.get(self.name or "", Schema({}))

    def arguments(self, text: str) -> None:
        if self._held is None:
            self.events.append(CallArguments(self._marks.unmark(text)))
        else:
            self._held.append(text)

    def announce(self) -> None:
        if self._held is not None and self.name is not None:
            held, self._held, self._space_before = "".join(self._held), None, self.text.trim()
            # A template that shows ids gets the model's own back, from the end of this one.
            self.events.append(CallStart(self.name, f"call_{secrets.token_hex(12)}{self.written_id}"))
            self.arguments(held)

    def end_call(self) -> None:
        """The closing brace comes last of all, so that the arguments of a broken call are never valid."""
        self.arguments("}")
        self.announce()
        self.events.append(CallEnd())
        self._forget_call()

    def fail_call(self, written: str) -> None:
        if self._held is None:
            self.events.append(CallBroken(self._space_before + self._marks.unmark(written)))
            self.text.resume()
        else:
            self.text.write(written)
        self._forget_call()

    def _forget_call(self) -> None:
        self.name, self.written_id, self._held = None, "", []
