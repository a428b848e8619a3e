"""Fits the order of roles. What a message becomes hardly depends on later ones, so a prompt stays in the cache."""

from collections.abc import Sequence
from itertools import groupby, takewhile

from sooner.text.chat_template import with_reasoning
from sooner.text.history.habits import Habits, Message
from sooner.text.spelled_tools import spell_result

INSTRUCTING = ("system", "developer")
_LETTERS = {"system": "s", "developer": "d", "user": "u", "assistant": "a", "tool": "t"}
_SHORTEST_UP_TO = {"u": "u", "a": "ua", "c": "uc", "t": "uct"}
"""A conversation that ends with such a message."""


def fit_turns(messages: Sequence[Message], habits: Habits, *, continues: bool) -> list[Message]:
    """With `continues`, the model goes on with the last message."""
    opening = list(takewhile(lambda message: message["role"] in INSTRUCTING, messages))
    turns = _with_known_roles(messages[len(opening) :], habits, is_instructed=bool(opening))
    opening = _fit_opening(opening, habits, ending=_letter(turns[-1]) if turns else None)
    if opening and opening[0]["role"] == "user":
        is_shared = bool(turns) and turns[0]["role"] == "user"
        opening, turns = [], [_merged([*opening, *turns[:is_shared]]), *turns[is_shared:]]
    fitted = [*opening, *_alternating(turns, habits)]
    return [one if continues and one is fitted[-1] else _not_empty(one, habits) for one in fitted]


def _fit_opening(opening: list[Message], habits: Habits, ending: str | None) -> list[Message]:
    """The instructions at the start. Some templates show them only if the user speaks last."""
    if not opening:
        return opening
    rest = {None: "", "t": "uct", "a": "ua.", "c": "ua."}.get(ending, "u")
    rest = "u" if len(rest) > 1 and habits.fails(rest) else rest
    if not habits.fails("".join(map(_letter, opening[:3])) + rest):
        return opening
    roles = (role for role in (opening[0]["role"], "system") if not habits.fails(_LETTERS[role] + rest))
    return [_merged(opening) | {"role": next(roles, "user")}]


def _with_known_roles(turns: Sequence[Message], habits: Habits, *, is_instructed: bool) -> list[Message]:
    """An instruction or a result that cannot stand where it does becomes the user's."""
    fitted, before = [], ""
    for message, following in zip(turns, [*map(_letter, turns[1:]), ""], strict=False):
        letter = _letter(message)
        if letter in ("s", "d"):
            if habits.fails("s" * (is_instructed and not habits.fails("su")) + before + letter + following):
                message = message | {"role": "user"}
            else:
                is_instructed = True
        elif letter == "t" and not before.endswith("t") and habits.fails(f"{before}t"):
            message = {"role": "user", "content": spell_result(message["content"])}
        if (letter := _letter(message)) == "t":
            before = before if before.endswith("t") else f"{before}t"
        else:
            before = _SHORTEST_UP_TO.get(letter, before)
        fitted.append(message)
    return fitted


def _alternating(turns: Sequence[Message], habits: Habits) -> list[Message]:
    fitted: list[Message] = []
    for role, group in groupby(turns, lambda message: message["role"]):
        run, before = list(group), _letter(fitted[-1]) if fitted else ""
        first = _letter(run[0])
        if role == "assistant" and not fitted and habits.fails(first) and not habits.fails(f"u{first}"):
            fitted.append({"role": "user", "content": ""})
        if role == "user" and before in ("c", "t"):
            shape = _SHORTEST_UP_TO[before]
            if habits.fails(f"{shape}u") and not habits.fails(f"{shape}a"):
                fitted.append({"role": "assistant", "content": ""})
        if len(run) > 1 and role in ("user", "assistant"):
            shape = "uu" if role == "user" else "uacta" if run[-1].get("tool_calls") else "uaa"
            run = [_merged(run)] if habits.fails(shape) else run
        fitted += run
    return fitted


def _not_empty(message: Message, habits: Habits) -> Message:
    shape = {"s": "Su", "d": "Du", "u": "U", "a": "uA", "t": "ucT"}.get(_letter(message))
    is_refused = not message["content"] and shape and habits.fails(shape) and not habits.fails(shape.lower())
    return message | {"content": " "} if is_refused else message


def _merged(run: Sequence[Message]) -> Message:
    merged = {key: value for message in reversed(run) for key, value in message.items()}
    merged["content"] = "\n\n".join(message["content"] for message in run if message["content"])
    if calls := [call for message in run for call in message.get("tool_calls") or ()]:
        merged["tool_calls"] = calls
    thoughts = [str(message["reasoning"]) for message in run if message.get("reasoning")]
    return with_reasoning(merged, "\n\n".join(thoughts)) if thoughts else merged


def _letter(message: Message) -> str:
    """As in a probe's shape. A role of the template's own has none."""
    is_call = message["role"] == "assistant" and message.get("tool_calls")
    return "c" if is_call else _LETTERS.get(message["role"], "")
