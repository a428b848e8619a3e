"""How calls stand in an answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sooner.text.formats.call import JsonCall, NamedCall
from sooner.text.formats.cursor import Cursor, MalformedError, Parse
from sooner.text.formats.lark import ANY_TEXT, Lark, either
from sooner.text.formats.scribe import Scribe


class WrittenCall(NamedTuple):
    name: str
    arguments: Mapping[str, Any]
    id: str = ""


@dataclass(frozen=True, kw_only=True)
class Calls:
    """A block is `opening`, `before`, its calls and `after`. A parser takes any whitespace where these have some."""

    opening: str
    before: str = ""
    call: JsonCall | NamedCall
    within: str | None = None
    """Between the calls of a block, if it may have several."""
    after: str = ""
    between: str | None = None
    """Between blocks, if the model writes several."""
    markers: tuple[str, ...]
    """Whatever may be a token of its own."""
    turn_end: str = ""
    """A token with which the model waits for the results."""

    def read(self, cursor: Cursor, scribe: Scribe) -> Parse[None]:
        """The rest of the answer."""
        while (yield from cursor.until((self.opening,) if scribe.tools else (), scribe.text.write)):
            yield from self.read_block(cursor, scribe, self.opening)

    def read_block(self, cursor: Cursor, scribe: Scribe, taken: str) -> Parse[None]:
        """From just after its opening."""
        cursor.start_record()
        try:
            yield from cursor.expect(self.before)
            while True:
                yield from self.call.read(cursor, scribe)
                has_more = self.within is not None and (yield from cursor.finds(self.within))
                if not has_more:
                    yield from self._read_after(cursor)
                scribe.end_call()
                if not has_more:
                    break
                taken = ""
                cursor.start_record()
        except MalformedError:
            scribe.fail_call(taken + cursor.end_record())
        else:
            cursor.end_record()

    def write(self, calls: Sequence[WrittenCall]) -> str:
        bodies = [self.call.write(*call) for call in calls]
        blocks = bodies if self.within is None else [self.within.join(bodies)]
        return (self.between or "").join(f"{self.opening}{self.before}{block}{self.after}" for block in blocks)

    def rule(self, lark: Lark, calls: Mapping[str, str], *, several: bool, may_be_text: bool = False) -> str:
        """`calls` has the rule of each tool's call, by its name."""
        call = lark.rule(either(calls.values()))
        more = f"({lark.text(self.within)} {call})*" if several and self.within is not None else ""
        block = lark.rule(f"{lark.text(self.before)} {call} {more} {lark.text(self.after)}")
        if several and self.between is not None:
            # Models of one format differ in whether a line ends between blocks.
            block += f" ({either([lark.text(self.between), ''])} {lark.text(self.opening)} {block})*"
        if may_be_text:
            return f"{lark.terminal(ANY_TEXT)} | {lark.text_through(self.opening)} {block}"
        return f"{lark.text(self.opening)} {block}"

    def answer_rule(self, lark: Lark, answer: str) -> str:
        """For an answer in place of a call."""
        return answer

    def _read_after(self, cursor: Cursor) -> Parse[None]:
        """A model may end its turn in place of the closing marker."""
        if self.after:
            yield from cursor.spaces()
            if (yield from cursor.peek()) or cursor.is_cut:
                yield from cursor.expect(self.after)
