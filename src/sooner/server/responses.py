"""Sends a generation to its client, whole or as events, and ends it if the client leaves."""

import asyncio
import logging
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from sooner.chat.protocol import ChatRequest, Generation
from sooner.server.auth import until_disconnect
from sooner.server.bodies import fragments, object_fragments
from sooner.server.choices import Choice, take_in_order
from sooner.server.errors import ApiError, to_events
from sooner.server.recorder import Record
from sooner.server.room import Visit
from sooner.server.runner import EngineRunner, Job
from sooner.server.scores import Json
from sooner.server.usage import speculation, usage

logger = logging.getLogger("sooner.requests")

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class GenerationResponse(Response):
    def __init__(
        self,
        body: Generation,
        choices: Sequence[Choice],
        model_name: str,
        runner: EngineRunner,
        record: Record | None,
        visit: Visit,
    ) -> None:
        super().__init__()
        self._asked = body
        self._choices = choices
        self._runner = runner
        self._record = record
        self._visit = visit
        self._job = Job([choice.request for choice in choices], on_end=visit.leave_queue, streams=body.stream)
        is_chat = isinstance(body, ChatRequest)
        self._head: Json = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": "chat.completion" + ".chunk" * body.stream if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model_name,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        hang_up = asyncio.ensure_future(until_disconnect(receive))
        answer = asyncio.ensure_future(
            self._stream(send) if self._asked.stream else self._send_whole(scope, receive, send)
        )
        try:
            self._runner.submit(self._job)
            await asyncio.wait([hang_up, answer], return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                answer.result()
        finally:
            hang_up.cancel()
            answer.cancel()
            self._runner.cancel(self._job)
            self._visit.end()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            while self._job.unfinished:
                await self._await_news()
            self._check()
        except ApiError as error:
            await error.response()(scope, receive, send)
            return
        headers = [(b"content-type", b"application/json")]
        async for part, has_more in self._runner.pacer.parts(object_fragments(self._members())):
            if headers:
                headers += [] if has_more else [(b"content-length", b"%d" % len(part))]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                headers = []
            await send({"type": "http.response.body", "body": part, "more_body": has_more})

    def _members(self) -> Iterator[tuple[str, Any]]:
        yield from self._head.items()
        yield "choices", (choice.take(index) for index, choice in enumerate(self._choices))
        if isinstance(self._asked, ChatRequest):  # vLLM puts these beside a chat's choices.
            yield from self._choices[0].prompt_fields().items()
        yield from self._closing(with_usage=True).items()

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        errors = []
        try:
            while not self._has_ended:
                await self._await_news()
                async for part, _ in self._runner.pacer.parts(_framed(self._events())):
                    if part:
                        await send({"type": "http.response.body", "body": part, "more_body": True})
                self._check()
        except ApiError as error:
            errors.append(error.body())
        await send({"type": "http.response.body", "body": to_events(errors, are_last=True)})

    @property
    def _has_ended(self) -> bool:
        return all(choice.reply for choice in self._choices)

    def _events(self) -> Iterator[Json]:
        """For the tokens that have come, short of a choice that has failed."""
        options = self._asked.stream_options
        for chunk in take_in_order(self._choices):
            if (reply := self._choices[chunk["index"]].reply) and reply.error:
                return
            running = {"usage": usage(self._choices, self._asked.n)} if options.continuous_usage_stats else {}
            events = [{**self._head, "choices": iter([part]), **running} for part in _opened(chunk)]
            if self._has_ended:
                events += [{**self._head, "choices": []}] * options.include_usage
                events[-1] |= self._closing(options.include_usage)
            yield from events

    async def _await_news(self) -> None:
        news = self._job.news
        if not self._runner.is_alive:
            raise ApiError("the engine has stopped; restart the server", 503)
        await news.wait()
        news.clear()
        self._check()

    def _check(self) -> None:
        for choice in self._choices:
            if (reply := choice.reply or choice.request.reply) and reply.error:
                raise ApiError(reply.error, 400 if choice.request.policy.fault else 500)

    def _closing(self, with_usage: bool) -> Json:
        counts, figures = usage(self._choices, self._asked.n), speculation(self._choices)
        speed = figures["speculative_decoding"]
        logger.info(
            "%s: %d + %d tokens, %.1f tokens/s, %.2f tokens/step",
            *(self._head["id"], counts["prompt_tokens"], counts["completion_tokens"]),
            *(speed["tokens_per_second"], speed["tokens_per_step"]),
        )
        for choice in self._choices:
            if self._record and choice.tokens_sent and (reply := choice.reply):
                self._record({"id": self._head["id"], **choice.asked, "response": reply.text})
        return {"usage": counts, "metrics": figures} if with_usage else {"metrics": figures}


def _framed(events: Iterable[Json]) -> Iterator[bytes]:
    for event in events:
        yield b"data: "
        yield from fragments(event)
        yield b"\n\n"


def _opened(chunk: Json) -> list[Json]:
    """The role goes ahead of any log-probabilities: OpenAI's client counts twice those that open a later choice."""
    if not chunk["logprobs"] or "role" not in chunk.get("delta", ()):
        return [chunk]
    opening = {"role": chunk["delta"].pop("role"), "content": ""}
    return [{"index": chunk["index"], "logprobs": None, "finish_reason": None, "delta": opening}, chunk]
