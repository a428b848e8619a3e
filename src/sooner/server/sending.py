"""Sends a generation to its client, whole or as events, and ends it if the client leaves."""

import asyncio
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from sooner.engine.runner import EngineRunner, Job
from sooner.server.apis.exchange import Exchange
from sooner.server.auth import unless_hung_up
from sooner.server.bodies import Pacer, object_fragments
from sooner.server.dialects import dialect_of
from sooner.server.errors import ApiError
from sooner.server.recorder import Record
from sooner.server.room import Visit
from sooner.server.usage import prompt_progress, speculation, usage

logger = logging.getLogger("sooner.requests")

KEEP_ALIVE_SECONDS = 3.0
PROGRESS_SECONDS = 0.25
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class GenerationResponse(Response):
    def __init__(
        self, exchange: Exchange[Any], runner: EngineRunner, pacer: Pacer, record: Record | None, visit: Visit
    ) -> None:
        super().__init__()
        self._exchange, self._outputs = exchange, exchange.outputs
        self._runner, self._pacer = runner, pacer
        self._record = record
        self._visit = visit
        requests = [output.request for output in self._outputs]
        self._job = Job(requests, on_end=visit.leave_queue, streams=exchange.is_watched)
        self._last_write = time.monotonic()
        self._reports_progress = exchange.body.return_progress
        self._reported = -1

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._runner.submit(self._job)
            answer = self._stream(send) if self._exchange.body.stream else self._send_whole(scope, receive, send)
            await unless_hung_up(answer, receive)
        finally:
            self._runner.cancel(self._job)
            self._visit.end()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            while self._job.unfinished:
                await self._await_news()
            self._check()
        except ApiError as error:
            await dialect_of(self._exchange.path).response(error)(scope, receive, send)
            return
        headers = [(b"content-type", b"application/json")]
        async for part, has_more in self._pacer.parts(self._noted(object_fragments(self._exchange.whole()))):
            if headers:
                headers += [] if has_more else [(b"content-length", b"%d" % len(part))]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                headers = []
            await self._write(send, part, has_more=has_more)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        exchange = self._exchange
        await self._write(send, exchange.opening())
        try:
            while not exchange.has_ended:
                has_news = await self._await_news(self._seconds_to_pulse())
                await self._write(send, self._progress())
                if has_news:
                    async for part, _ in self._pacer.parts(self._noted(exchange.news())):
                        await self._write(send, part)
                    self._check()
                if not exchange.has_ended and time.monotonic() - self._last_write >= KEEP_ALIVE_SECONDS:
                    await self._write(send, exchange.pulse({}))
        except ApiError as error:
            await self._write(send, exchange.failure(error), has_more=False)
        else:
            await self._write(send, exchange.ending(), has_more=False)

    async def _write(self, send: Send, part: bytes, *, has_more: bool = True) -> None:
        while self._exchange.notes:
            await send(self._exchange.notes.pop(0))
        if part or not has_more:
            await send({"type": "http.response.body", "body": part, "more_body": has_more})
            self._last_write = time.monotonic()

    def _seconds_to_pulse(self) -> float:
        left = self._last_write + KEEP_ALIVE_SECONDS - time.monotonic()
        return min(left, PROGRESS_SECONDS) if self._reports_progress else left

    def _progress(self) -> bytes:
        """If it is asked for, and there has been some."""
        if not self._reports_progress:
            return b""
        progress = prompt_progress(self._outputs[:: self._exchange.body.n])
        if progress["processed"] <= self._reported:
            return b""
        self._reported, self._reports_progress = progress["processed"], progress["processed"] < progress["total"]
        return self._exchange.pulse({"prompt_progress": progress})

    async def _await_news(self, seconds: float | None = None) -> bool:
        news = self._job.news
        if not self._runner.is_alive:
            raise ApiError("the engine has stopped; restart the server", 503)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await news.wait()
        has_news = news.is_set()
        news.clear()
        self._check()
        if has_news and self._exchange.has_enough():
            self._runner.cancel(self._job)
        return has_news

    def _check(self) -> None:
        for output in self._outputs:
            if (reply := output.reply or output.request.reply) and reply.error:
                raise ApiError(reply.error, 400 if output.request.policy.fault else 500)

    def _noted(self, fragments: Iterable[bytes]) -> Iterator[bytes]:
        """If they end the response, it is logged and recorded before the client has them."""
        yield from fragments
        if not all(output.reply and not output.reply.error for output in self._outputs):
            return
        counts, speed = usage(self._outputs, self._exchange.body.n), speculation(self._outputs)["speculative_decoding"]
        logger.info(
            "%s: %d + %d tokens, %.1f tokens/s, %.2f tokens/step",
            *(self._exchange.id, counts["prompt_tokens"], counts["completion_tokens"]),
            *(speed["tokens_per_second"], speed["tokens_per_step"]),
        )
        for output in self._outputs:
            if self._record and output.tokens_sent and (reply := output.reply):
                self._record({"id": self._exchange.id, **output.asked, "response": reply.text})
