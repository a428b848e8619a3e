"""What a part is made of, and what it finds."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

Status = Literal["passed", "failed", "met", "missed", "measured", "skipped"]


class Result(NamedTuple):
    status: Status
    text: str
    figures: dict[str, Any]


class Case(NamedTuple):
    subject: str
    """Neighbours with one subject run in one process, and share what it has loaded."""
    title: str
    run: Callable[[], Iterable[Result]]
    load: Callable[[Any], object] = lambda backend: None
    """Loads what it runs onto a back end. That launches its kernels, so that they can be compiled ahead."""

    @property
    def name(self) -> str:
        return f"{self.subject}, {self.title}"


def check(has_passed: bool, text: str, **figures: Any) -> Result:
    return Result("passed" if has_passed else "failed", text, figures)


def measure(text: str, *, is_goal_met: bool | None = None, **figures: Any) -> Result:
    return Result("measured" if is_goal_met is None else "met" if is_goal_met else "missed", text, figures)
