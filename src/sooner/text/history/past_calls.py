"""Fits earlier calls and their results."""

import hashlib
import json
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from sooner.errors import RequestError
from sooner.text.chat_template import with_reasoning
from sooner.text.formats.call import ID_LENGTH
from sooner.text.history.habits import Habits, Message
from sooner.text.spelled_tools import as_object, function_of

_FIXED_ID = re.compile(f"[a-zA-Z0-9]{{{ID_LENGTH}}}")


class Exchange(NamedTuple):
    """A message and the results that follow it, each with the place of its call, or else a place beyond them."""

    message: Message
    calls: list[Message]
    results: list[tuple[int, Message]]


def check_calls(messages: Sequence[Message]) -> None:
    for number, message in enumerate(messages, 1):
        calls = message.get("tool_calls") or []
        if not isinstance(calls, list) or not all(isinstance(function_of(call).get("name"), str) for call in calls):
            raise RequestError(
                f"message {number} has a call without a name; write tool_calls as "
                "[{'id': 'a', 'type': 'function', 'function': {'name': 'f', 'arguments': {}}}]"
            )


def match_results(messages: Sequence[Message], habits: Habits | None) -> list[Message]:
    """With arguments, ids and names as the template wants them. `habits` is None if it will not see the calls."""
    fitted: list[Message] = []
    ids = _Ids(habits) if habits else None
    for message, calls, results in _exchanges(messages):
        is_shuffled = [place for place, _ in results] != sorted(place for place, _ in results)
        if is_shuffled and not (habits and habits.shows_ids_of_results()):  # Only their order tells them apart.
            results.sort(key=lambda pair: pair[0])
        if habits and ids:
            for call in calls:
                _fit_arguments(function_of(call), habits)
                ids.fit(call, "id")
            for place, result in results:
                if place >= len(calls):
                    ids.fit(result, "tool_call_id")
                elif call_id := calls[place].get("id"):
                    result |= {"tool_call_id": call_id, "name": result.get("name") or function_of(calls[place])["name"]}
        fitted += [message, *(result for _, result in results)]
    return fitted


def one_call_each(messages: Sequence[Message]) -> list[Message]:
    """Each call in a message of its own, and its result after it."""
    fitted: list[Message] = []
    for message, calls, results in _exchanges(messages):
        groups = [[{"role": "assistant", "content": "", "tool_calls": [call]}] for call in calls] or [[message]]
        groups[0][0] = message | {"tool_calls": calls[:1]} if calls else message
        for place, result in results:
            groups[min(place, len(groups) - 1)].append(result)
        fitted += [one for group in groups for one in group]
    return fitted


def remark_as_reasoning(message: Message) -> Message:
    return with_reasoning(message | {"content": ""}, f"{message['reasoning']}\n\n{message['content']}")


def _exchanges(messages: Sequence[Message]) -> Iterator[Exchange]:
    starts = [place for place, message in enumerate(messages) if not place or message["role"] != "tool"]
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=True):
        calls, results = messages[start].get("tool_calls") or [], messages[start + 1 : end]
        waiting: defaultdict[str, deque[int]] = defaultdict(deque)
        for place, call in enumerate(calls):
            waiting[str(call.get("id") or "")].append(place)
        queues = [waiting[str(result.get("tool_call_id") or "")] for result in results]
        places = [queue.popleft() if queue else None for queue in queues]
        # A result without an id answers the first call that is left.
        left = iter(sorted(set(range(len(calls))).difference(places)))
        pairs = [
            ((len(calls) if result.get("tool_call_id") else next(left, len(calls))) if place is None else place, result)
            for place, result in zip(places, results, strict=True)
        ]
        yield Exchange(messages[start], calls, pairs)


def _fit_arguments(function: Message, habits: Habits) -> None:
    arguments = function.get("arguments")
    if habits.wants_text_arguments:
        if not isinstance(arguments, str):
            function["arguments"] = json.dumps({} if arguments is None else arguments, ensure_ascii=False, default=str)
    elif not isinstance(arguments, Mapping) and habits.fails("uct", arguments=str if type(arguments) is str else list):
        function["arguments"] = as_object(arguments)


class _Ids:
    """Nine letters and digits, for a template that takes no others. An id depends only on those before it."""

    def __init__(self, habits: Habits) -> None:
        self._habits = habits
        self._used: set[str] = set()

    def fit(self, holder: Message, key: str) -> None:
        given = str(holder.get(key) or "")
        if len(given) == ID_LENGTH:
            self._used.add(given)
        elif self._habits.fails("uct", id_length=32 if given else 0) and not self._habits.fails("uct"):
            fitted = given[-ID_LENGTH:]  # Sooner's own ids end with the one that the model wrote.
            while not _FIXED_ID.fullmatch(fitted) or fitted in self._used:
                fitted = hashlib.sha256(f"{given} {fitted} {len(self._used)}".encode()).hexdigest()[:ID_LENGTH]
            self._used.add(fitted)
            holder[key] = fitted
