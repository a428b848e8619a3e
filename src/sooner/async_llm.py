"""The public face for asyncio."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from sooner.engine import runner
from sooner.engine.call import Call
from sooner.errors import SoonerError
from sooner.library.keywords import Params, Sampling, Shaping, ToolChoice, Tools
from sooner.library.loaded import Loaded
from sooner.library.orders import (
    READ_AHEAD_BATCHES,
    Conversation,
    Entry,
    Job,
    Order,
    Orders,
    Prompt,
    reply_of,
    requests_of,
)
from sooner.options import Options
from sooner.replies import Piece, Reply
from sooner.sampling.params import SamplingParams
from sooner.system import forks
from sooner.system.chatter import held_back
from sooner.text.tokenizer import Tokenizer


class AsyncLLM:
    """`LLM`, with methods to await. Concurrent calls share a batch, and cancelling one stops its work.

    The model loads on another thread, at `async with` or at the first call.
    """

    def __init__(self, model: Any, **options: Any) -> None:
        self._model, self._options = model, Options.from_keywords(options)
        self._worker = ThreadPoolExecutor(1, "sooner-loading")
        """It loads and then closes, so a load that nobody awaits any more is still closed."""
        self._loading: Future[None] | None = None
        self._closing: Future[None] | None = None
        self._loaded: Loaded | None = None
        self._runner: runner.EngineRunner | None = None
        forks.in_child(self, AsyncLLM._leave_threads)

    async def __aenter__(self) -> Self:
        try:
            await self._open()
        except BaseException:
            self._begin_closing()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """End the calls in flight, save the draft store, if any, and free the model. This also happens at exit."""
        await asyncio.shield(asyncio.wrap_future(self._begin_closing()))

    @property
    def tokenizer(self) -> Tokenizer:
        return self._ready.tokenizer

    @property
    def max_model_len(self) -> int:
        return self._ready.max_model_len

    @property
    def settings(self) -> str:
        return self._ready.settings

    @property
    def default_params(self) -> SamplingParams:
        return self._ready.default_params

    @default_params.setter
    def default_params(self, params: SamplingParams) -> None:
        self._ready.default_params = params

    async def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        params: Params = None,
        *,
        sampling_params: Params = None,
        **sampling: Any,
    ) -> list[Reply]:
        """As `LLM.generate`."""
        orders, given = await self._open(), Sampling(params, sampling_params, sampling)
        return await self._complete(await asyncio.to_thread(orders.generate, prompts, given))

    async def chat(
        self,
        messages: str | Conversation | Iterable[str | Conversation],
        params: Params = None,
        *,
        sampling_params: Params = None,
        tools: Tools = None,
        tool_choice: ToolChoice = "auto",
        enable_thinking: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **sampling: Any,
    ) -> list[Reply]:
        """As `LLM.chat`."""
        orders, given = await self._open(), Sampling(params, sampling_params, sampling)
        shaping = Shaping(tools, tool_choice, enable_thinking, chat_template_kwargs)
        return await self._complete(await asyncio.to_thread(orders.chat, messages, given, shaping))

    async def stream(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams | None = None,
        *,
        sampling_params: SamplingParams | None = None,
        tools: Tools = None,
        tool_choice: ToolChoice = "auto",
        enable_thinking: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **sampling: Any,
    ) -> AsyncGenerator[Piece, None]:
        """As `LLM.stream`, for `async for`."""
        orders, given = await self._open(), Sampling(params, sampling_params, sampling)
        shaping = Shaping(tools, tool_choice, enable_thinking, chat_template_kwargs)
        reading = await asyncio.to_thread(orders.stream, prompt, given, shaping)
        with held_back(runner.is_engine_thread):
            job = self._submit([reading], streams=True)
            try:
                while True:
                    while not reading.request.pieces:
                        await self._news(job)
                    yield (piece := reading.next_piece())
                    if piece.reply:
                        return
            finally:
                self._cancel(job)

    async def generate_each(self, jobs: Iterable[Job]) -> AsyncGenerator[Reply, None]:
        """As `LLM.generate_each`, for `async for`."""
        orders, call, unread = await self._open(), Call(), iter(jobs)
        size = READ_AHEAD_BATCHES * self._ready.engine.max_batch
        window: deque[tuple[Entry, runner.Job]] = deque()
        try:
            while True:
                for job in unread if len(window) < size else ():
                    window += [(one, self._submit([one])) for one in await asyncio.to_thread(orders.job, job, call)]
                    if len(window) >= size:
                        break
                if not window:
                    return
                await self._end_of(window[0][1])
                yield await asyncio.to_thread(reply_of, window.popleft()[0])
        finally:
            for _, running in window:
                self._cancel(running)

    @property
    def _ready(self) -> Loaded:
        if self._loaded is None:
            raise SoonerError("the model is not loaded yet; use `async with AsyncLLM(...)`, or await a call first")
        return self._loaded

    async def _open(self) -> Orders:
        self._check_open()
        self._loading = self._loading or self._worker.submit(self._load)
        if self._runner is None:
            await asyncio.shield(asyncio.wrap_future(self._loading))
        return Orders(self._ready)

    def _load(self) -> None:
        loaded = Loaded(self._model, self._options)
        started = runner.EngineRunner(loaded.engine)
        loaded.closing.callback(started.stop)
        self._loaded, self._runner, self._model = loaded, started, None

    def _leave_threads(self) -> None:
        """In a forked child, where to wait for the parent's threads would be to wait for ever."""
        self._worker, self._runner = ThreadPoolExecutor(1, "sooner-loading"), None
        self._loading, self._closing = (one if one and one.done() else None for one in (self._loading, self._closing))

    def _begin_closing(self) -> Future[None]:
        if self._closing is None:
            self._closing = self._worker.submit(self._shut_down)
            self._worker.shutdown(wait=False)
        return self._closing

    def _shut_down(self) -> None:
        if self._loaded:
            self._loaded.assembly = self._runner = None
            self._loaded.shut_down()

    def _check_open(self) -> None:
        if self._closing is not None:
            raise SoonerError("this LLM is closed; make another")

    async def _complete(self, order: Order) -> list[Reply]:
        job = self._submit(order.entries)
        try:
            await self._end_of(job)
        finally:
            self._cancel(job)
        return await asyncio.to_thread(order.replies)

    def _submit(self, entries: Sequence[Entry], *, streams: bool = False) -> runner.Job:
        self._check_open()
        job = runner.Job(requests_of(entries), streams=streams)
        if job.requests and (running := self._runner):
            running.submit(job)
        return job

    def _cancel(self, job: runner.Job) -> None:
        if running := self._runner:
            running.cancel(job)

    async def _end_of(self, job: runner.Job) -> None:
        for request in job.requests:
            while request.reply is None:
                await self._news(job)

    async def _news(self, job: runner.Job) -> None:
        self._check_open()
        if not (running := self._runner) or not running.is_alive:
            raise SoonerError("the engine has stopped; make another AsyncLLM")
        await job.news.wait()
        job.news.clear()
        self._check_open()
