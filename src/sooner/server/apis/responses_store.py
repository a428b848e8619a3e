"""Keeps responses in memory, and puts their items into the requests that refer to them.

It stands just inside the gate of the process that clients reach, so replicas keep nothing and any may take a turn.
"""

import json
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import Response
from starlette.datastructures import QueryParams
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sooner.chat.limits import check_json_shape
from sooner.server.dialects import RESPONSES_PATH
from sooner.server.errors import ApiError, json_response, to_json
from sooner.server.settings import MAX_BODY_BYTES, ServerSettings

ID_PREFIX = "resp_"
KEEP = "sooner.keep"
"""The type of a message that holds a response to store."""
_OVERHEAD_BYTES = 512
"""For the objects around a turn, or around an item."""
_GONE = "it was not stored under this key, or has been deleted or pushed out"


@dataclass(frozen=True, slots=True)
class Turn:
    """As JSON. It holds only its own items, so that a chain grows as its text does."""

    previous: str | None
    input: bytes
    """The items, with commas between them."""
    output: dict[str, bytes]
    response: bytes

    @property
    def size(self) -> int:
        items = sum(len(item) + _OVERHEAD_BYTES for item in self.output.values())
        return _OVERHEAD_BYTES + len(self.input) + items + len(self.response)


class Shelf:
    """One key's turns. The least recently used go first, and none before those that follow from it."""

    def __init__(self, most_bytes: int) -> None:
        self.size = 0
        self._most_bytes = most_bytes
        self._turns: OrderedDict[str, Turn] = OrderedDict()
        self._items: dict[str, bytes] = {}

    def keep(self, response: dict[str, Any], items: bytes) -> None:
        output = {item["id"]: to_json(item) for item in response["output"]}
        turn = Turn(response["previous_response_id"], items, output, to_json(response))
        if turn.size > self._most_bytes:
            return
        self._turns[response["id"]] = turn
        self._items |= output
        self.size += turn.size
        list(self._chain(response["id"]))
        while self.size > self._most_bytes:
            self.delete(next(iter(self._turns)))

    def get(self, response_id: str) -> Turn:
        if response_id not in self._turns:
            raise ApiError(f"there is no such response: {_GONE}", 404, code="response_not_found")
        return self._turns[response_id]

    def delete(self, response_id: str) -> None:
        turn = self.get(response_id)
        self.size -= turn.size
        del self._turns[response_id]
        for item_id in turn.output:
            del self._items[item_id]

    def item(self, item_id: str) -> bytes:
        if item_id not in self._items:
            raise ApiError(f"there is no item {item_id[:64]!r}: {_GONE}; send the item itself", 404, param="input")
        return self._items[item_id]

    def history(self, response_id: str) -> list[bytes]:
        chain = list(self._chain(response_id))
        if not chain or chain[-1].previous is not None:
            raise ApiError(
                f"the previous response, or one before it, is not found: {_GONE}; send the whole conversation",
                param="previous_response_id",
                code="previous_response_not_found",
            )
        return [item for turn in reversed(chain) for item in (turn.input, *turn.output.values())]

    def _chain(self, response_id: str | None) -> Iterator[Turn]:
        """The last turn first. It marks them as used."""
        while response_id is not None and (turn := self._turns.get(response_id)):
            self._turns.move_to_end(response_id)
            yield turn
            response_id = turn.previous


def response_store(settings: ServerSettings) -> list[Middleware]:
    """Keys have equal shares, so that none can push out another's."""
    if settings.response_store_mb is None:
        return []
    return [Middleware(_Store, share=settings.response_store_mb * 2**20 // (len(settings.api_keys) or 1))]


class _Store:
    def __init__(self, app: ASGIApp, share: int) -> None:
        self._app = app
        self._shelves = defaultdict[str | None, Shelf](partial(Shelf, share))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, method = scope.get("path", ""), scope.get("method")
        parent, _, name = path.rpartition("/")
        if method == "POST" and path in (RESPONSES_PATH, f"{RESPONSES_PATH}/input_tokens"):
            await self._create(self._shelves[scope["tenant"]], scope, receive, send)
        elif method in ("GET", "DELETE") and parent == RESPONSES_PATH and name != "input_tokens":
            shelf = self._shelves[scope["tenant"]]
            if method == "GET":
                if QueryParams(scope["query_string"]).get("stream") == "true":  # Clients would find no events.
                    raise ApiError("a stored response cannot be streamed; ask for it whole", param="stream")
                answer = Response(shelf.get(name).response, media_type="application/json")
            else:
                shelf.delete(name)
                answer = json_response({"id": name, "object": "response", "deleted": True})
            await answer(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _create(self, shelf: Shelf, scope: Scope, receive: Receive, send: Send) -> None:
        body, items = _recalled(shelf, (await receive())["body"])  # The gate has gathered it.
        unread = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        async def watch(message: Message) -> None:
            if message["type"] == KEEP:
                shelf.keep(message["response"], items)
            else:
                await send(message)

        await self._app(scope, replay, watch)


def _recalled(shelf: Shelf, body: bytes) -> tuple[bytes, bytes]:
    """The body with all its items spelled out, and those that this turn adds. The route says what is wrong with it."""
    try:
        asked = json.loads(body)
        given, previous = asked.pop("input", None), asked.get("previous_response_id")
    except (ValueError, TypeError, AttributeError):
        return body, b""
    given = [{"role": "user", "content": given}] if isinstance(given, str) else [] if given is None else given
    if not isinstance(given, list) or not all(isinstance(item, dict) for item in given):
        return body, b""
    own = [shelf.item(str(item.get("id"))) if _is_reference(item) else to_json(item) for item in given]
    earlier = shelf.history(previous) if isinstance(previous, str) else []
    if not earlier and not any(map(_is_reference, given)):
        return body, b",".join(own)
    if sum(map(len, earlier + own)) > MAX_BODY_BYTES:
        raise ApiError(f"with its stored items, the input is larger than {MAX_BODY_BYTES >> 20} MiB; send less", 413)
    rest = b"," + to_json(asked)[1:] if asked else b"}"
    check_json_shape(body := b'{"input":[%b]%b' % (b",".join(filter(None, earlier + own)), rest))
    return body, b",".join(own)


def _is_reference(item: dict[str, Any]) -> bool:
    return item.get("type") == "item_reference" or (not item.get("type") and "id" in item and "role" not in item)
