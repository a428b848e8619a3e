"""What each key may have in the server at once: replies in the queue, and log-probabilities in memory."""

from collections.abc import Sequence

from sooner.chat.limits import MAX_CHOICES
from sooner.engine.request import Request
from sooner.server.errors import ApiError
from sooner.server.settings import MAX_KEY_LOGPROBS, MAX_REQUEST_LOGPROBS

_LONE_REPLIES_SHARE = 8
"""One in this many places of a queue is closed to requests for several replies."""


class Room:
    """A key's own. It and its visits are used on the event loop alone."""

    def __init__(self, max_batch: int, max_queue: int) -> None:
        self.free = max_batch + max_queue
        self.scored: dict[Visit, Sequence[Request]] = {}
        self._kept = max_queue // _LONE_REPLIES_SHARE
        self._most = min(MAX_CHOICES, self.free - self._kept)

    def enter(self, replies: int) -> "Visit":
        if replies > self._most:
            raise ApiError(f"n times the number of prompts must be at most {self._most}, not {replies}", param="n")
        if replies > self.free - (self._kept if replies > 1 else 0):
            raise ApiError("the server's queue is full; try again shortly", 429, code="queue_full")
        self.free -= replies
        return Visit(self, replies)


class Visit:
    """One response's part of a room."""

    def __init__(self, room: Room, replies: int) -> None:
        self._room = room
        self._places = replies

    def hold_logprobs(self, requests: Sequence[Request]) -> None:
        """Count those that the requests ask for, until the visit ends."""
        if requests[0].logprobs is None and requests[0].prompt_logprobs is None:
            return
        _limit_logprobs(requests)
        if sum(_entries(one) for held in (requests, *self._room.scored.values()) for one in held) > MAX_KEY_LOGPROBS:
            raise ApiError(
                f"unfinished and unread responses may hold {MAX_KEY_LOGPROBS:,} logprobs; try again when some are read",
                429,
                code="queue_full",
            )
        self._room.scored[self] = requests

    def leave_queue(self) -> None:
        self._room.free += self._places
        self._places = 0

    def end(self) -> None:
        self.leave_queue()
        self._room.scored.pop(self, None)


def _limit_logprobs(requests: Sequence[Request]) -> None:
    """Refuse what asks for too many. Replies without `max_tokens` end where the limit is reached."""
    asked = sum(map(_entries, requests))
    if asked > MAX_REQUEST_LOGPROBS:
        raise ApiError(
            f"the request asks for {asked:,} logprobs (replies x tokens x entries for each), and the limit is "
            f"{MAX_REQUEST_LOGPROBS:,}; lower n, logprobs or max_tokens, or send fewer prompts at once",
            param="logprobs",
            code="too_many_logprobs",
        )
    for request in requests:
        if request.logprobs is not None and request.params.max_tokens is None:
            tokens = 1 + (MAX_REQUEST_LOGPROBS - asked) // (len(requests) * request.logprobs.width)
            request.max_length = min(request.max_length, request.context.prompt_length + tokens)


def _entries(request: Request) -> int:
    """As a response lists them. Without `max_tokens`, those that are there so far."""
    prompt, entries = request.context.prompt_length, 0
    if request.prompt_logprobs is not None:
        entries += prompt * request.prompt_logprobs.width
    if request.logprobs is not None:
        is_open = request.params.max_tokens is None or request.reply is not None
        entries += (max(len(request.logprobs), 1) if is_open else request.max_length - prompt) * request.logprobs.width
    return entries
