"""Sends a generation to its client, whole or as events, and ends it if the client leaves."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Sequence

from fastapi import Response
from starlette.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from sooner.chat.protocol import ChatRequest, Generation
from sooner.server.choices import Choice, Json, take_in_order
from sooner.server.errors import ApiError, json_response, to_events
from sooner.server.gate import until_disconnect
from sooner.server.recorder import Record
from sooner.server.runner import EngineRunner, Job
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
        on_end: Callable[[], None],
    ) -> None:
        super().__init__()
        self._asked = body
        self._choices = choices
        self._runner = runner
        self._record = record
        self._job = Job([choice.request for choice in choices], on_end=on_end, streams=body.stream)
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
            self._job.on_end()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            while self._job.unfinished:
                await self._await_news()
            self._check()
            whole = await run_in_threadpool(self._assemble) if self._has_scores else self._assemble()
            response = json_response(whole | self._closing(with_usage=True))
        except ApiError as error:
            response = error.response()
        await response(scope, receive, send)

    @property
    def _has_scores(self) -> bool:
        """Log-probabilities make a reply a hundred times as large."""
        params = self._job.requests[0].params
        return params.logprobs is not None or params.prompt_logprobs is not None

    def _assemble(self) -> Json:
        choices = [choice.take(index) for index, choice in enumerate(self._choices)]
        # vLLM puts these beside a chat's choices.
        prompt = self._choices[0].prompt_fields() if isinstance(self._asked, ChatRequest) else {}
        return {**self._head, "choices": choices, **prompt}

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        options = self._asked.stream_options
        events: list[Json] = []
        try:
            while not all(choice.reply for choice in self._choices):
                if events:
                    await send({"type": "http.response.body", "body": to_events(events), "more_body": True})
                events = []
                await self._await_news()
                chunks = take_in_order(self._choices)
                self._check()
                running = {"usage": usage(self._choices, self._asked.n)} if options.continuous_usage_stats else {}
                parts = [part for chunk in chunks for part in _opened(chunk)]
                events = [{**self._head, "choices": [part], **running} for part in parts]
            if options.include_usage:
                events.append({**self._head, "choices": []})
            events[-1] |= self._closing(options.include_usage)
        except ApiError as error:
            events.append(error.body())
        await send({"type": "http.response.body", "body": to_events(events, are_last=True)})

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


def _opened(chunk: Json) -> list[Json]:
    """The role goes ahead of any log-probabilities: OpenAI's client counts twice those that open a later choice."""
    if not chunk["logprobs"] or "role" not in chunk.get("delta", ()):
        return [chunk]
    opening = {"role": chunk["delta"].pop("role"), "content": ""}
    return [{"index": chunk["index"], "logprobs": None, "finish_reason": None, "delta": opening}, chunk]
