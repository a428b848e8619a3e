"""What an answer consists of, in the order in which it is written."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from sooner.replies import Reply, ToolCall


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    """Nothing but its arguments comes between this and `CallEnd` or `CallBroken`."""

    name: str
    id: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class CallArguments:
    """A part of a JSON object. The parts are valid JSON only if `CallEnd` follows."""

    text: str


@dataclass(frozen=True, slots=True)
class CallEnd:
    pass


@dataclass(frozen=True, slots=True)
class CallBroken:
    """The call was cut short or went wrong. It is never repaired, since it might then do harm."""

    text: str
    """All of it, as the model wrote it."""


@dataclass(frozen=True, slots=True)
class Finish:
    reason: Literal["stop", "length", "tool_calls", "abort", "error"]
    reply: Reply = field(compare=False, repr=False)


Event = Text | Reasoning | CallStart | CallArguments | CallEnd | CallBroken | Finish


def joined(events: Iterable[Event]) -> list[Event]:
    """With each run of text, of reasoning or of arguments as one event."""
    result: list[Event] = []
    for kind, run in itertools.groupby(events, type):
        if kind is Text or kind is Reasoning or kind is CallArguments:
            result.append(kind("".join(event.text for event in run)))  # type: ignore[union-attr]
        else:
            result += run
    return result


def gathered(events: Iterable[Event]) -> list[Event]:
    """For an answer that is sent whole: joined, and with a broken call as the text that it was."""
    result: list[Event] = []
    call_start = 0
    for event in events:
        if isinstance(event, CallStart):
            call_start = len(result)
        if isinstance(event, CallBroken):
            result[call_start:] = [Text(event.text)]
        else:
            result.append(event)
    return joined(result)


@dataclass
class Answer:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)

    @classmethod
    def of(cls, events: Iterable[Event]) -> "Answer":
        answer = cls()
        for event in gathered(events):
            if isinstance(event, Text):
                answer.content += event.text
            elif isinstance(event, Reasoning):
                answer.reasoning += event.text
            elif isinstance(event, CallStart):
                answer.calls.append(ToolCall(event.id, event.name, ""))
            elif isinstance(event, CallArguments):
                answer.calls[-1] = answer.calls[-1]._replace(arguments=event.text)
        return answer
