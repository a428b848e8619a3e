"""What the server asks of a protocol."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Generic, TypeVar

from fastapi import Response
from starlette.types import Message

from sooner.chat.job import ChatJob
from sooner.chat.protocol import Generation
from sooner.chat.sampling import read_params
from sooner.engine.call import Call
from sooner.sampling.params import SamplingParams
from sooner.server.dialects import dialect_of, named_event
from sooner.server.errors import ApiError
from sooner.server.outputs import Output
from sooner.server.preparer import Preparer
from sooner.server.scores import Json
from sooner.server.usage import speculation
from sooner.text.events import Event, Finish, gathered

Body = TypeVar("Body", bound=Generation)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class Exchange(ABC, Generic[Body]):
    """One request and its response. A stream is `opening`, then `news` and `pulse` as they fall due, then `ending`."""

    path: ClassVar[str]
    body_type: ClassVar[type[Generation]]
    id_prefix: ClassVar[str]
    aliases: ClassVar[tuple[str, ...]] = ()
    """Models whose names begin so stand for the served one."""

    def __init__(self, body: Body, model_name: str) -> None:
        self.body = body
        self.model_name = model_name
        self.id = new_id(self.id_prefix)
        self.outputs: list[Output] = []
        self.notes: list[Message] = []
        """For the layers between here and the client. They go ahead of the next bytes."""

    @property
    def reply_count(self) -> int:
        return self.body.n

    @property
    def has_ended(self) -> bool:
        return all(output.reply for output in self.outputs)

    @property
    def is_watched(self) -> bool:
        """Whether it must see tokens as they come."""
        return self.body.stream

    def has_enough(self) -> bool:
        """Whether any more tokens would be thrown away."""
        return False

    @abstractmethod
    def prepare(self, preparer: Preparer, tenant: str | None) -> None:
        """Sets `outputs`, off the event loop."""

    def too_long(self, error: ApiError) -> Response:
        return dialect_of(self.path).response(error)

    @abstractmethod
    def whole(self) -> Iterable[tuple[str, Any]]:
        """The members of a response that is not streamed, for `object_fragments`."""

    def opening(self) -> bytes:
        return b""

    @abstractmethod
    def news(self) -> Iterable[bytes]:
        """For the tokens that have come, short of a reply that has failed."""

    @abstractmethod
    def pulse(self, progress: Json) -> bytes:
        """An event that adds nothing to the answer, and holds these fields if there are any."""

    def ending(self) -> bytes:
        return b""

    def failure(self, error: ApiError) -> bytes:
        """In place of `ending`."""
        return dialect_of(self.path).end_stream(error, 0)


class AnswerExchange(Exchange[Body]):
    """For a protocol of one chat reply, whose stream of named events builds up the whole response."""

    count_path: ClassVar[str]

    @abstractmethod
    def job(self, params: SamplingParams) -> ChatJob: ...

    @abstractmethod
    def _write(self, event: Event) -> Iterable[Json]:
        """Adds it to the result, and gives the events that say so."""

    @abstractmethod
    def _result(self) -> Json:
        """After `Finish`."""

    def count(self, preparer: Preparer) -> Json:
        return {"input_tokens": preparer.count(self.job(preparer.defaults))}

    def prepare(self, preparer: Preparer, tenant: str | None) -> None:
        self.outputs = preparer.chat(self.job(read_params(self.body, preparer.defaults, tenant)), Call(tenant))

    def whole(self) -> Iterator[tuple[str, Any]]:
        [output] = self.outputs
        for event in gathered(output.read(output.take())):
            list(self._write(event))
        yield from self._result().items()

    def news(self) -> Iterator[bytes]:
        [output] = self.outputs
        for event in output.read(output.take()):
            if not (isinstance(event, Finish) and event.reply.error):
                yield from map(self._frame, self._write(event))

    def _frame(self, event: Json) -> bytes:
        return named_event(event)

    def _own_fields(self) -> Json:
        """What Sooner adds to a finished response."""
        return {"metrics": speculation(self.outputs)} | (
            self.outputs[0].token_ids() if self.body.return_token_ids else {}
        )
