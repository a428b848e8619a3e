"""How a model marks its reasoning."""

from collections.abc import Callable
from dataclasses import dataclass

from sooner.text.events import CallBroken, Text
from sooner.text.formats.calls import Calls
from sooner.text.formats.cursor import Cursor, Parse, run_whole
from sooner.text.formats.scribe import Scribe

_MOST_TRIES = 32


@dataclass(frozen=True, kw_only=True)
class Thinking:
    """Only a reply that begins with `opening`, or whose prompt ends with it, has reasoning."""

    opening: str
    closing: str
    markers: tuple[str, ...]
    """Whatever may be a token of its own."""
    is_certain: bool = False
    """Whether the model reasons before every answer."""
    bridge: str = ""
    """What follows `closing`."""
    answer_opening: str = ""
    """What follows that, unless a call does."""

    def read(self, cursor: Cursor, scribe: Scribe, calls: Calls, *, is_open: bool) -> Parse[None]:
        if not is_open:
            space = yield from cursor.spaces()
            if not (yield from cursor.takes(self.opening)):
                scribe.text.write(space)
                yield from cursor.takes(self.answer_opening)
                return
        scribe.is_reasoning = True
        scribe.reasoning.trim()
        endings = (self.closing, calls.opening) if scribe.tools and calls.opening else (self.closing,)
        ending = yield from cursor.until(endings, scribe.reasoning.write)
        if ending not in (self.closing, None):
            held = [cursor.marks.mark(calls.opening)]
            ending = yield from cursor.until((self.closing,), held.append)
            if ending or cursor.is_cut:
                scribe.reasoning.write("".join(held))
            elif _read_last_calls("".join(held), cursor, scribe, calls):
                return
        if ending is None:
            scribe.reasoning.flush()
            return
        scribe.is_reasoning = False
        scribe.reasoning.trim()
        scribe.text.trim()
        yield from cursor.takes(self.bridge)
        yield from cursor.takes(self.answer_opening)


def _read_last_calls(text: str, cursor: Cursor, scribe: Scribe, calls: Calls) -> bool:
    """A model that ends its turn with a call means it, even if it forgot to close its reasoning."""
    opening = cursor.marks.mark(calls.opening)
    for tries in range(min(text.count(opening), _MOST_TRIES), 0, -1):
        thought = text.rsplit(opening, tries)[0]
        trial = Scribe(cursor.marks, scribe.tools)
        run_whole(calls.read(Cursor(cursor.marks, text[len(thought) :]), trial))
        if not any(isinstance(event, Text | CallBroken) for event in trial.events):
            scribe.reasoning.write(thought)
            scribe.events += trial.events
            return True
    scribe.reasoning.write(text)
    return False


class Preamble:
    """Finds where the answer begins in a reply's text, since stop strings apply only from there."""

    def __init__(self, thinking: Thinking, *, is_open: bool) -> None:
        # Where an answer has an opening of its own, every marked reply has a preamble.
        self._opening = thinking.markers[0] if thinking.answer_opening else thinking.opening
        self._ending = thinking.answer_opening or thinking.closing
        self._seen = ""
        self.split: Callable[[str], tuple[str, str]] = self._inside if is_open else self._undecided
        """The parts of some more text that lie before and in the answer."""

    def finish(self) -> str:
        """The answer's text that was held back."""
        return self._seen if self.split == self._undecided else ""

    def _undecided(self, text: str) -> tuple[str, str]:
        text, self._seen = self._seen + text, ""
        if text.lstrip().startswith(self._opening):
            self.split = self._inside
        elif self._opening.startswith(text.lstrip()):
            self._seen = text
            return "", ""
        else:
            self.split = _in_answer
        return self.split(text)

    def _inside(self, text: str) -> tuple[str, str]:
        window = self._seen + text
        self._seen = window[-len(self._ending) :]
        if self._ending not in window:
            return text, ""
        self.split = self._after
        answer = self.split(window.partition(self._ending)[2])[1]
        return text[: len(text) - len(answer)], answer

    def _after(self, text: str) -> tuple[str, str]:
        if answer := text.lstrip():
            self.split = _in_answer
        return text[: len(text) - len(answer)], answer


def _in_answer(text: str) -> tuple[str, str]:
    return "", text


def between(opening: str, closing: str) -> Thinking:
    return Thinking(opening=opening, closing=closing, markers=(opening, closing))


THINK = between("<think>", "</think>")
