"""Ends a model's reasoning after a number of tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    tokens: int
    """From the start of the reply."""
    ending: Sequence[int]
    """What must follow, if the reasoning has not ended by then."""
    is_reasoning: Callable[[Sequence[int]], bool]
    """Whether a reply ends within its reasoning."""

    def may_force(self, written: int) -> bool:
        return 0 <= written - self.tokens < len(self.ending)

    def forced(self, reply: Sequence[int]) -> int | None:
        """Where `may_force` holds."""
        return self.ending[len(reply) - self.tokens] if self.is_reasoning(reply[: self.tokens]) else None
