"""One reply on its way from the engine to a client, whatever the protocol."""

from sooner.chat.answers import AnswerReader
from sooner.engine.request import Request
from sooner.replies import Piece, Reply
from sooner.server.scores import Json
from sooner.text.events import Event


class Output:
    def __init__(self, request: Request, asked: Json, reader: AnswerReader | None = None) -> None:
        self.request = request
        self.asked = asked
        """The prompt, as a recording holds it."""
        self.tokens_sent = 0
        self.reply: Reply | None = None
        """Set once the last piece is taken, which can be a moment before the request has it."""
        self._reader = reader

    @property
    def reasoning_tokens(self) -> int:
        return self._reader.reasoning_tokens if self._reader else 0

    def take(self) -> list[Piece]:
        """Those that came since the last call."""
        if pieces := self.request.pieces.take_all():
            self.reply = pieces[-1].reply
            self.tokens_sent += sum(piece.token_id is not None for piece in pieces)
        return pieces

    def read(self, pieces: list[Piece]) -> list[Event]:
        """Only a chat has events."""
        assert self._reader is not None
        return self._reader.push(pieces)

    def token_ids(self) -> Json:
        """It must have ended."""
        assert self.reply is not None
        return {"prompt_token_ids": self.reply.prompt_token_ids, "token_ids": self.reply.token_ids}
