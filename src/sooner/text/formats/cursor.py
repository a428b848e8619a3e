"""Reads text that is still arriving.

A parser is a generator that yields whenever it needs more text. So it cannot tell how the text was cut into pieces.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeAlias, TypeVar

from sooner.text.formats.marks import Marks

Result = TypeVar("Result")
Parse: TypeAlias = Generator[None, None, Result]
Write = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_BETWEEN_WORDS = re.compile(r"\s+|(?<=>)(?=<)")


class MalformedError(Exception):
    """What the cursor has come to does not fit the format."""


class Cursor:
    """Its text is marked, and the literals that it is asked for are not."""

    def __init__(self, marks: Marks, whole: str | None = None) -> None:
        self.marks = marks
        self.has_ended = whole is not None
        self.is_cut = False
        """Whether the text ended before the model had finished."""
        self._text, self._at = whole or "", 0
        self._record: list[str] | None = None
        self._record_start = 0

    def add(self, text: str) -> None:
        if self._record is not None:
            self._record.append(self._text[self._record_start : self._at])
        self._text, self._at, self._record_start = self._text[self._at :] + text, 0, 0

    def start_record(self) -> None:
        self._record, self._record_start = [], self._at

    def end_record(self) -> str:
        """What has been taken since `start_record`."""
        parts, self._record = self._record or [], None
        return "".join([*parts, self._text[self._record_start : self._at]])

    def peek(self) -> Parse[str]:
        """The next character, or none at the end."""
        while self._at == len(self._text) and not self.has_ended:
            yield
        return self._text[self._at : self._at + 1]

    def sees(self, *literals: str) -> Parse[str | None]:
        """The first of them that comes next."""
        for literal in literals:
            marked = self.marks.mark(literal)
            while not self._text.startswith(marked, self._at) and self._may_become(marked, self._at):
                yield
            if self._text.startswith(marked, self._at):
                return literal
        return None

    def takes(self, *literals: str) -> Parse[str | None]:
        if literal := (yield from self.sees(*literals)):
            self._at += len(self.marks.mark(literal))
        return literal

    def finds(self, literal: str) -> Parse[bool]:
        """Takes the literal with any whitespace before its words. One that has begun must be completed."""
        for place, word in enumerate(words_of(literal)):
            yield from self.spaces()
            if not (yield from self.takes(word)):
                if place:
                    raise MalformedError
                return False
        return True

    def expect(self, literal: str) -> Parse[None]:
        if not (yield from self.finds(literal)):
            raise MalformedError

    def run(self, characters: re.Pattern[str]) -> Parse[str]:
        """Takes all that a pattern of the form `[...]*` matches."""
        parts = []
        while True:
            match = characters.match(self._text, self._at)
            assert match
            parts.append(match[0])
            self._at = match.end()
            if self._at < len(self._text) or self.has_ended:
                return "".join(parts)
            yield

    def spaces(self) -> Parse[str]:
        return self.run(_SPACE)

    def short(self, pattern: re.Pattern[str], longest: int) -> Parse[str]:
        """Takes a match, if there is one."""
        while len(self._text) - self._at < longest and not self.has_ended:
            yield
        match = pattern.match(self._text, self._at)
        self._at = match.end() if match else self._at
        return match[0] if match else ""

    def until(self, literals: tuple[str, ...], write: Write) -> Parse[str | None]:
        """Writes the text up to one of the literals, and takes that. None means that the text ended first."""
        marked = tuple(map(self.marks.mark, literals))
        pattern = _any_of(marked)
        while True:
            match = pattern.search(self._text, self._at)
            end = match.start() if match else min(map(self._partial, marked), default=len(self._text))
            if end > self._at:
                write(self._text[self._at : end])
            self._at = match.end() if match else end
            if match or self.has_ended:
                return literals[marked.index(match[0])] if match else None
            yield

    def _may_become(self, marked: str, start: int) -> bool:
        return not self.has_ended and len(self._text) - start < len(marked) and marked.startswith(self._text[start:])

    def _partial(self, marked: str) -> int:
        """Where an ending of the text starts that could go on to be the literal."""
        start = self._text.find(marked[0], max(self._at, len(self._text) - len(marked) + 1))
        while start >= 0 and not self._may_become(marked, start):
            start = self._text.find(marked[0], start + 1)
        return len(self._text) if start < 0 else start


def run_whole(parser: Parse[object]) -> None:
    """For a cursor that has all its text."""
    for _ in parser:
        raise AssertionError("a parser waits after the end of its text")


@cache
def words_of(literal: str) -> list[str]:
    return [word for word in _BETWEEN_WORDS.split(literal) if word]


@cache
def _any_of(literals: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, literals)) or "(?!)")
