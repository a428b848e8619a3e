"""What may come before a grammar's text: a model's reasoning, or anything up to `starts_after`."""

from collections.abc import Sequence
from dataclasses import dataclass

from sooner.sampling.places import Allowed


@dataclass(frozen=True, kw_only=True)
class Prelude:
    """`opening`, any tokens through `closing`, `bridge`, and perhaps one of `gaps`. A stage is a place in that row."""

    closing: int
    opening: tuple[int, ...] = ()
    is_optional: bool = False
    """Whether the grammar's text may come at once, in place of the opening."""
    bridge: tuple[int, ...] = ()
    gaps: tuple[int, ...] = ()

    def follow(self, stage: int, tokens: Sequence[int]) -> tuple[int, int | None]:
        """The stage after the tokens, and where among them the grammar's text starts, if it does."""
        free, last = len(self.opening), len(self.opening) + 1 + len(self.bridge)
        for place, token in enumerate(tokens):
            if stage == last:
                return stage, place + (token in self.gaps)
            if stage == 0 and self.is_optional and token != self.opening[0]:
                return stage, place
            stage += stage != free or token == self.closing
            if stage == last and not self.gaps:
                return stage, place + 1
        return stage, None

    def allowed(self, stage: int, start: Allowed, endings: tuple[int, ...]) -> Allowed:
        """`start` is what the grammar allows first. The text may not end before the grammar is met."""
        free = len(self.opening)
        if stage == 0 and self.is_optional:
            return start._replace(also=self.opening[:1])
        if stage < free:
            return Allowed(self.opening[stage:])
        if stage == free:
            return Allowed(but=tuple(token for token in endings if token != self.closing))
        rest = self.bridge[stage - free - 1 :]
        return Allowed(rest) if rest else start._replace(also=self.gaps)
