"""A request's output, from the engine's thread to its reader's."""

from array import array
from collections.abc import Iterator

from sooner.replies import Piece, Reply
from sooner.sampling.logprobs import ScoreTable


class Pieces:
    """Output that the caller has yet to take. It waits in columns: a `Piece` takes hundreds of bytes."""

    def __init__(self, logprobs: ScoreTable | None, *, is_kept: bool) -> None:
        self._logprobs = logprobs
        self._is_kept = is_kept
        self._tokens = array("i")
        self._drafters: list[str | None] = []
        self._texts: list[str] = []
        self._reply: Reply | None = None
        self._last = -1
        self._taken = 0

    def __len__(self) -> int:
        return len(self._texts) - self._taken

    def __iter__(self) -> Iterator[Piece]:
        """Without taking them."""
        return (self._piece(place, with_logprobs=True) for place in range(self._taken, len(self._texts)))

    @property
    def written(self) -> tuple[list[str], list[str | None]]:
        """The text of every piece, taken or not, and the drafter of each."""
        return self._texts, self._drafters

    def append(self, text: str, token: int | None, drafter: str | None, reply: Reply | None = None) -> None:
        if not self._is_kept:
            return
        if reply:
            self._reply, self._last = reply, len(self._texts)
        if token is not None:
            self._tokens.append(token)
        self._drafters.append(drafter)
        self._texts.append(text)  # Last, since this shows the piece to the reader.

    def popleft(self) -> Piece:
        self._taken += 1
        return self._piece(self._taken - 1, with_logprobs=True)

    def take_all(self) -> list[Piece]:
        """Without their logprobs, which stay in the request's table."""
        places = range(self._taken, len(self._texts))
        self._taken = places.stop
        return [self._piece(place, with_logprobs=False) for place in places]

    def _piece(self, place: int, *, with_logprobs: bool) -> Piece:
        token = self._tokens[place] if place < len(self._tokens) else None
        logprobs = self._logprobs[place] if with_logprobs and self._logprobs and token is not None else None
        reply = self._reply if place == self._last else None
        return Piece(self._texts[place], token, self._drafters[place], logprobs, reply)
