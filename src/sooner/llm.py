"""The public face: load, generate, chat, stream."""

import itertools
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any, Self

from sooner.engine.call import Call
from sooner.engine.engine import Engine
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
from sooner.library.reading import Reading
from sooner.options import Options
from sooner.replies import Piece, Reply
from sooner.sampling.params import SamplingParams
from sooner.system import forks
from sooner.system.chatter import held_back

_POLL_SECONDS = 0.005


class LLM:
    """A model with its drafters. Threads may share one: their requests join the same batch, and take turns.

    `model` is a Hub name, a folder or a loaded transformers model. docs/reference.md lists the options.
    """

    def __init__(self, model: Any, **options: Any) -> None:
        self._loaded = loaded = Loaded(model, Options.from_keywords(options))
        self._orders = Orders(loaded)
        self._make_lock()
        forks.in_child(self, LLM._make_lock)
        self.tokenizer = loaded.tokenizer
        self.max_model_len = loaded.max_model_len
        self.settings = loaded.settings
        """One line on the weights, kernels, threads, memory and drafters in use."""

    @property
    def default_params(self) -> SamplingParams:
        """From the model's generation_config.json; used where a call gives no `SamplingParams`."""
        return self._loaded.default_params

    @default_params.setter
    def default_params(self, params: SamplingParams) -> None:
        self._loaded.default_params = params

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Save the draft store, if any, and free the model. This also happens at exit."""
        self._loaded.assembly = None  # Threads that are generating stop after this step.
        with self._stepping:
            self._loaded.shut_down()

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        params: Params = None,
        *,
        sampling_params: Params = None,
        **sampling: Any,
    ) -> list[Reply]:
        """Continue each text or list of token ids. With `n`, each has that many replies in a row.

        Keywords such as `max_tokens` change the given `SamplingParams`, or else the model's defaults.
        In a list of prompts, one that fails gets a reply with its `error`; a lone prompt raises RequestError.
        """
        return self._complete(self._orders.generate(prompts, Sampling(params, sampling_params, sampling)))

    def chat(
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
        """Answer one conversation, or each of a list. A string is a user's message. Otherwise it is like `generate`.

        `tools` and `tool_choice` are as in OpenAI's API.
        """
        shaping = Shaping(tools, tool_choice, enable_thinking, chat_template_kwargs)
        return self._complete(self._orders.chat(messages, Sampling(params, sampling_params, sampling), shaping))

    def stream(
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
    ) -> Generator[Piece, None, None]:
        """A piece for each token, as it comes; the last carries the reply. Closing it early aborts.

        A text is continued as by `generate`, and a list of messages is answered as by `chat`.
        """
        shaping = Shaping(tools, tool_choice, enable_thinking, chat_template_kwargs)
        return self._pieces(self._orders.stream(prompt, Sampling(params, sampling_params, sampling), shaping))

    def generate_each(self, jobs: Iterable[Job]) -> Generator[Reply, None, None]:
        """A reply for each (prompt or conversation, params), in order, as soon as it and those before it are done.

        Jobs are read a few batches ahead, so there may be any number. One that fails gets a reply with its `error`.
        A Reply among them keeps its place and is passed on. Closing the generator early aborts the rest.
        """
        with closing(self.generate_numbered(jobs, in_order=True)) as replies:
            yield from (reply for _, reply in replies)

    def generate_numbered(self, jobs: Iterable[Job], *, in_order: bool) -> Generator[tuple[int, Reply], None, None]:
        """Each reply with its place among them all."""
        entries, size = enumerate(self._submit(jobs)), READ_AHEAD_BATCHES * self._engine.max_batch
        window: dict[int, Entry] = {}

        def ready() -> list[int]:
            return [place for place in itertools.islice(window, 1 if in_order else None) if _has_ended(window[place])]

        try:
            while True:
                window.update(itertools.islice(entries, size - len(window)))
                if not window:
                    return
                self._step_until(lambda: bool(ready()))
                for place in ready():
                    yield place, reply_of(window.pop(place))
        finally:
            self._abort(window.values())

    @property
    def _engine(self) -> Engine:
        return self._loaded.engine

    def _make_lock(self) -> None:
        self._stepping = threading.Lock()

    def _complete(self, order: Order) -> list[Reply]:
        try:
            self._add(order.entries)
            for entry in order.entries:
                self._step_until(lambda: _has_ended(entry))  # noqa: B023
        finally:
            self._abort(order.entries)
        return order.replies()

    def _pieces(self, reading: Reading) -> Generator[Piece, None, None]:
        stepper: int | None = None
        with held_back(lambda: threading.get_ident() == stepper):
            try:
                self._add([reading])
                while True:
                    stepper = threading.get_ident()
                    self._step_until(lambda: bool(reading.request.pieces))
                    stepper = None
                    yield (piece := reading.next_piece())
                    if piece.reply:
                        return
            finally:
                self._abort([reading])

    def _submit(self, jobs: Iterable[Job]) -> Iterator[Entry]:
        call = Call()
        for job in jobs:
            for entry in self._orders.job(job, call):
                self._add([entry])
                yield entry

    def _add(self, entries: Iterable[Entry]) -> None:
        for request in requests_of(entries):
            self._engine.add(request)

    def _step_until(self, is_done: Callable[[], bool]) -> None:
        # Only `with` takes the lock: Ctrl-C just after an `acquire` call would leave it held for good.
        while not is_done():
            if self._stepping.locked():  # Its holder steps for everyone.
                time.sleep(_POLL_SECONDS)
                continue
            with self._stepping:
                if not is_done():
                    self._engine.step()

    def _abort(self, entries: Iterable[Entry]) -> None:
        unfinished = [request for request in requests_of(entries) if request.reply is None]
        if not unfinished or (assembly := self._loaded.assembly) is None:
            return
        for request in unfinished:
            assembly.engine.abort(request)
        if not self._stepping.locked():  # Otherwise the next step does it.
            with self._stepping:
                assembly.engine.settle()


def _has_ended(entry: Entry) -> bool:
    return isinstance(entry, Reply) or entry.request.reply is not None
