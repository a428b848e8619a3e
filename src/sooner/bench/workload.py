"""The prompts of a benchmark."""

import random
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from sooner.chat.entries import read_entry
from sooner.data import Record, read_records
from sooner.data.framing import Framing, Prompt, as_messages
from sooner.data.lines import describe
from sooner.errors import FileError, OptionError, RequestError, suggest
from sooner.sampling.params import SamplingParams


@dataclass(frozen=True)
class Task:
    """One request, and the user's turns that follow its answer."""

    line: int
    category: str | None
    prompt: Prompt
    params: SamplingParams
    later_turns: Sequence[str] = ()
    number: int = 0
    turn: int = 0
    shaping: dict[str, Any] = field(default_factory=dict)
    """Its `tools`, `chat_template_kwargs` and the like."""

    def after(self, answer: str) -> Self | None:
        if not self.later_turns:
            return None
        said = [{"role": "assistant", "content": answer}, {"role": "user", "content": self.later_turns[0]}]
        prompt = [*(as_messages(self.prompt) or ()), *said]
        return replace(self, prompt=prompt, later_turns=self.later_turns[1:], turn=self.turn + 1)


def choose_records(path: str, count: int, categories: Collection[str] = ()) -> list[Record]:
    """Up to `count`, evenly spread over the categories and within each, in a fixed random order."""
    groups: dict[str | None, list[Record]] = {}
    seen: set[str] = set()
    for record in read_records(path):
        if record.error:
            raise FileError(record.error)
        # A prompt's second run would be drafted from its first answer.
        if (text := repr((record.prompt, record.messages, record.turns, record.options.get("system")))) not in seen:
            seen.add(text)
            groups.setdefault(record.category, []).append(record)
    for category in categories:
        if category not in groups:
            known = [name for name in groups if name is not None]
            remedy = suggest(category, known) if known else "its entries have none, so drop --category"
            raise OptionError(f"{describe(path)} has no category {category!r}; {remedy}")
    wanted = sorted((group for name, group in groups.items() if not categories or name in categories), key=len)
    chosen: list[Record] = []
    for index, group in enumerate(wanted):
        share = min(len(group), -((len(chosen) - count) // (len(wanted) - index)))
        chosen += [group[place * len(group) // share] for place in range(share)]
    return random.Random(0).sample(chosen, len(chosen))


def make_tasks(
    records: Iterable[Record], framing: Framing, params: SamplingParams, max_turns: int | None = None
) -> list[Task]:
    """Each has a seed of its own, counted from that of `params`, so that every run asks for the same text."""
    tasks = []
    for number, record in enumerate(records):
        try:
            entry = read_entry(record, framing, replace(params, seed=((params.seed or 0) + number) % 2**63))
        except (OptionError, RequestError) as error:
            raise FileError(f"line {record.line}: {error}") from None
        later_turns = (record.turns or [])[1:max_turns]
        own = replace(entry.params, n=1)
        tasks.append(Task(record.line, record.category, entry.prompt, own, later_turns, number, shaping=entry.shaping))
    return tasks
