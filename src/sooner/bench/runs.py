"""Runs configurations by turns, so that the machine's changes of speed hit them alike."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sooner.bench.workload import Task


@dataclass(frozen=True)
class Sample:
    """One answer. What a server does not report is None."""

    task: Task
    digest: str
    prompt_tokens: int | None
    cached_tokens: int | None
    output_tokens: int
    first_token_seconds: float
    decode_seconds: float
    drafted_tokens: int | None
    accepted_tokens: int | None
    steps: int | None

    @property
    def decoded_tokens(self) -> int:
        """Those after the first. Some servers count none for an answer that ends at once."""
        return max(self.output_tokens - 1, 0)


class Run(ABC):
    """One configuration's pass over the tasks. Its clock stands still while others run."""

    settings: str = ""

    def __init__(self) -> None:
        self.samples: list[Sample] = []
        self.seconds = 0.0

    @property
    @abstractmethod
    def progress(self) -> float | None:
        """About how many requests are done, or None once all are."""

    @abstractmethod
    def advance(self) -> None:
        """Take a turn."""

    def close(self) -> None:  # noqa: B027
        """Called however the run ends."""


def interleave(runs: Sequence[Run], on_progress: Callable[[float], object] = lambda requests: None) -> None:
    """Whoever is furthest behind goes next, so that all write the same text at about the same time."""
    while unfinished := [(progress, index) for index, run in enumerate(runs) if (progress := run.progress) is not None]:
        progress, index = min(unfinished)
        on_progress(progress)
        runs[index].advance()


def digest_of(answer: object) -> str:
    return hashlib.sha256(ascii(answer).encode()).hexdigest()[:16]
