"""What the front and a replica send each other, pickled, over a pair of sockets that no other process can reach."""

from dataclasses import dataclass
from typing import Any

from starlette.types import Scope

from sooner.errors import SoonerError
from sooner.server.replicas.reader import Progress


@dataclass(frozen=True)
class Answer:
    call: int
    scope: Scope
    body: bytes


@dataclass(frozen=True)
class Note:
    call: int
    progress: Progress


@dataclass(frozen=True)
class Measure:
    call: int


@dataclass(frozen=True)
class Close:
    pass


Order = Answer | Note | Measure | Close


@dataclass(frozen=True)
class Result:
    call: int
    value: Any
    """None follows a call's last."""


@dataclass(frozen=True)
class Heartbeat:
    """The first says that the model has loaded."""

    is_healthy: bool


@dataclass(frozen=True)
class LogLine:
    level: int
    text: str


News = Result | Heartbeat | LogLine | SoonerError
