"""Places in a grammar, through llguidance."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Self

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MOST_FORCED = 256
"""llguidance tokenises all the forced text anew for every mask. A run of this many tokens is worked out once."""


class Allowed(NamedTuple):
    """What may come next. With no field set, anything may."""

    forced: tuple[int, ...] = ()
    """The tokens that must come next."""
    bits: bytes = b""
    """Otherwise, one for each token."""
    fault: str | None = None
    also: tuple[int, ...] = ()
    but: tuple[int, ...] = ()
    """Exceptions, for and against."""

    def has_bit(self, token: int) -> bool:
        return token >> 3 < len(self.bits) and bool(self.bits[token >> 3] >> (token & 7) & 1)


class Place:
    """Moving on gives a new place, so that branches can share what lies above them.

    The places that `after` gives see the same calls with any guesses or none, so they pass a limit at the same token.
    """

    def __init__(self, matcher: LLMatcher, vocabulary: LLTokenizer, run: tuple[int, ...] = (), taken: int = 0) -> None:
        """`run` is forced text that the matcher has yet to consume, of which `taken` tokens are behind this place."""
        self._matcher, self._vocabulary, self._taken = matcher, vocabulary, taken
        self._run = run or (() if matcher.is_stopped() else self._forced_run())
        self.forced = self._run[taken:]
        self.allowed = Allowed(self.forced)

    def with_mask(self) -> Self:
        if not self.forced:
            bits = self._matcher.compute_bitmask()
            fault = f"the grammar failed ({cause}); simplify it" if (cause := failure(self._matcher)) else None
            self.allowed = Allowed(bits=bits, fault=fault)
        return self

    def after(self, token: int) -> Place:
        return self.glance(token).with_mask()

    def glance(self, token: int) -> Place:
        """The next place without its mask: cheap, and good only for judging guesses."""
        if len(self.forced) > 1 and token == self.forced[0]:
            return Place(self._matcher, self._vocabulary, self._run, self._taken + 1)
        matcher = self._matcher.deep_copy()
        for one in (*self._run[: self._taken], token):
            matcher.consume_token(one)
        return Place(matcher, self._vocabulary)

    def allows(self, token: int) -> bool:
        """Where nothing is forced."""
        if self.allowed.bits:
            return self.allowed.has_bit(token)
        return self._matcher.validate_tokens([token]) == 1

    def _forced_run(self) -> tuple[int, ...]:
        """Where forced text spells an added token, llguidance offers that token, and would then refuse it."""
        run = self._matcher.compute_ff_tokens()[:MOST_FORCED]
        if not any(map(self._vocabulary.is_special_token, run)):
            return tuple(run)
        if legal := self._matcher.validate_tokens(run):
            return tuple(run[:legal])
        return tuple(self._vocabulary.greedy_tokenize(self._matcher.compute_ff_bytes().decode(errors="ignore")[:1]))


def failure(matcher: LLMatcher) -> str:
    """Empty if all is well. llguidance follows the cause with the whole grammar and its state."""
    return " ".join(matcher.get_error().partition("<state>")[0].split())[:300]
