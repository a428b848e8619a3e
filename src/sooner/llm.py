"""The public face: load, generate, chat, stream."""

import itertools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from numbers import Integral
from typing import Any, Self

from sooner.chat.answers import hidden_prelude, tell_apart
from sooner.chat.prompter import Prepared, Prompter
from sooner.engine.call import Call
from sooner.engine.engine import Engine
from sooner.engine.request import Request
from sooner.errors import OptionError, RequestError, SoonerError
from sooner.loading.assembly import Assembly, assemble
from sooner.options import Options
from sooner.replies import Piece, Reply
from sooner.sampling.params import SamplingParams
from sooner.system import forks
from sooner.system.imports import require
from sooner.text.encoding import encode_plain, encode_prompt
from sooner.text.tokenizer import ChatPrompt, Tokenizer

logger = logging.getLogger("sooner")

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Job = tuple[Prompt | Conversation, SamplingParams | None] | Reply

Encode = Callable[[Any, SamplingParams], Prepared]

READ_AHEAD_BATCHES = 8
"""Enough that the batch stays full while a long answer holds back the replies behind it."""
_POLL_SECONDS = 0.005


class LLM:
    """A model with its drafters. Threads may share one: their requests join the same batch, and take turns.

    `model` is a Hub name, a folder or a loaded transformers model. docs/reference.md lists the options.
    """

    def __init__(self, model: Any, **options: Any) -> None:
        assembly = assemble(model, Options.from_keywords(options))
        self._assembly: Assembly | None = assembly
        self._stepping = threading.Lock()
        self._shut_down = weakref.finalize(self, assembly.close)
        self._inherited: Assembly | None = None
        forks.in_child(self, LLM._disown)
        self.tokenizer = assembly.engine.tokenizer
        self.max_model_len = assembly.engine.max_model_len
        self.settings = assembly.settings
        """One line on the weights, kernels, threads, memory and drafters in use."""
        self.default_params = assembly.default_params
        """From the model's generation_config.json; used where a call gives no parameters."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Save the draft store, if any, and free the model. This also happens at exit."""
        self._assembly = None  # Threads that are generating stop after this step.
        with self._stepping:
            self._shut_down()

    def generate(self, prompts: Prompt | Iterable[Prompt], params: Params = None) -> list[Reply]:
        """Continue each text or list of token ids. With `n`, each has that many replies in a row.

        In a list of prompts, one that fails gets a reply with its `error`; a lone prompt raises RequestError.
        """
        items = prompts if isinstance(prompts, str) else _as_list(prompts)
        is_conversation = all(isinstance(item, Mapping) for item in items)  # One mistake, not a batch of them.
        is_lone = isinstance(items, str) or (len(items) > 0 and (isinstance(items[0], Integral) or is_conversation))
        return self._complete([items] if is_lone else items, params, self._as_it_is(encode_plain), is_lone)

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Reply]:
        """Answer one conversation, or each of a list. Errors are reported as by `generate`.

        `tools` and `tool_choice` are as in OpenAI's API.
        """
        if isinstance(messages, str):
            raise RequestError("chat takes messages; give [{'role': 'user', 'content': text}], or use generate")
        items = _as_list(messages)
        is_lone = len(items) > 0 and isinstance(items[0], Mapping)
        variables = dict(chat_template_kwargs or {})
        encode = self._as_it_is(lambda tokenizer, item: tokenizer.outlined_chat(item, variables))
        if tools or tool_choice != "auto":
            require("pydantic", "a chat with tools", RequestError)
            from sooner.chat.entries import prepare_chat

            shaping = {"tools": tools, "tool_choice": tool_choice, "chat_template_kwargs": variables}
            encode = partial(prepare_chat, Prompter(self.tokenizer, self.max_model_len), shaping)
        return self._complete([items] if is_lone else items, params, encode, is_lone)

    def stream(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[Piece, None, None]:
        """A piece of text for each token, as it comes; the last carries the reply. Closing it early aborts."""
        tokens = encode_prompt(self.tokenizer, prompt, **(chat_template_kwargs or {}))
        [params] = self._spread(params, 1)
        if params.n > 1:
            raise OptionError(f"a stream holds one reply, not n={params.n}; stream each of params.split()")
        return self._pieces(self._engine.prepare(tokens, params, stream=True))

    def generate_each(self, jobs: Iterable[Job]) -> Generator[Reply, None, None]:
        """A reply for each (prompt or conversation, params), in order, as soon as it and those before it are done.

        Jobs are read a few batches ahead, so there may be any number. One that fails gets a reply with its `error`.
        A Reply among them keeps its place and is passed on. Closing the generator early aborts the rest.
        """
        with closing(self.generate_numbered(jobs, in_order=True)) as replies:
            yield from (reply for _, reply in replies)

    def generate_numbered(self, jobs: Iterable[Job], *, in_order: bool) -> Generator[tuple[int, Reply], None, None]:
        """Each reply with its place among them all."""
        entries = enumerate(itertools.chain.from_iterable(map(partial(self._submit, Call()), jobs)))
        window: dict[int, Request | Reply] = {}
        size = READ_AHEAD_BATCHES * self._engine.max_batch

        def ready() -> list[int]:
            places = itertools.islice(window, 1 if in_order else None)
            return [place for place in places if isinstance(one := window[place], Reply) or one.reply is not None]

        try:
            while True:
                window.update(itertools.islice(entries, size - len(window)))
                if not window:
                    return
                self._step_until(lambda: bool(ready()))
                for place in ready():
                    yield place, self._await(window.pop(place))
        finally:
            self._abort(window.values())

    @property
    def _engine(self) -> Engine:
        if self._inherited is not None:
            raise SoonerError(
                "this LLM belongs to the process that this one was forked from; make one here, or use threads"
            )
        if self._assembly is None:
            raise SoonerError("this LLM is closed; make another")
        return self._assembly.engine

    def _disown(self) -> None:
        """In a forked child. The engine's threads are missing, and its processes and draft store are the parent's."""
        self._shut_down.detach()
        self._stepping = threading.Lock()
        self._inherited, self._assembly = self._inherited or self._assembly, None

    def _pieces(self, request: Request) -> Generator[Piece, None, None]:
        prelude, stage = None, 0
        if isinstance(request.tokens, ChatPrompt):
            prelude = hidden_prelude(self.tokenizer, request.tokens.outline, request.params)
        try:
            self._add(request, Call())
            while True:
                self._step_until(lambda: bool(request.pieces))
                piece = request.pieces.popleft()
                if piece.reply and piece.reply.error:
                    raise RequestError(piece.reply.error)
                if piece.reply:
                    self._told_apart(request, piece.reply)
                if prelude and piece.token_id is not None:
                    stage, start = prelude.follow(stage, [piece.token_id])
                    piece = piece if start == 0 else Piece("", **vars(piece))
                    prelude = prelude if start is None else None
                yield piece
                if piece.reply:
                    return
        finally:
            self._abort([request])

    def _complete(self, items: Sequence[Any], params: Params, encode: Encode, is_lone: bool) -> list[Reply]:
        entries: list[Request | Reply] = []
        for item, item_params in zip(items, self._spread(params, len(items)), strict=True):
            entries += self._prepare(item, item_params, encode)
        call = Call()
        try:
            for entry in entries:
                self._add(entry, call)
            replies = [self._await(entry) for entry in entries]
        finally:
            self._abort(entries)
        for index, reply in enumerate(replies):
            if reply.error and is_lone:
                raise RequestError(reply.error)
            if reply.error:
                logger.warning("request %d failed: %s", index, reply.error)
        return replies

    def _prepare(self, item: Any, params: SamplingParams, encode: Encode) -> list[Request | Reply]:
        try:
            prepared = encode(item, params)
            return [self._engine.prepare(prepared.tokens, one) for one in prepared.params.split()]
        except RequestError as error:
            return [Reply(error=str(error)) for _ in range(params.n)]

    def _as_it_is(self, encode: Callable[[Tokenizer, Any], list[int]]) -> Encode:
        return lambda item, params: Prepared(encode(self.tokenizer, item), params, {})

    def _submit(self, call: Call, job: Job) -> Iterator[Request | Reply]:
        if isinstance(job, Reply):
            yield job
            return
        if not (isinstance(job, tuple) and len(job) == 2):
            raise OptionError(f"a job must be a pair (prompt, params), not a {type(job).__name__}")
        [params] = self._spread(job[1], 1)
        for entry in self._prepare(job[0], params, self._as_it_is(encode_prompt)):
            self._add(entry, call)
            yield entry

    def _add(self, entry: Request | Reply, call: Call) -> None:
        if isinstance(entry, Request):
            entry.join(call)
            self._engine.add(entry)

    def _await(self, entry: Request | Reply) -> Reply:
        if isinstance(entry, Reply):
            return entry
        self._step_until(lambda: entry.reply is not None)
        assert entry.reply is not None
        return self._told_apart(entry, entry.reply)

    def _told_apart(self, request: Request, reply: Reply) -> Reply:
        if isinstance(request.tokens, ChatPrompt):
            tell_apart(reply, self.tokenizer, request.tokens.outline, request.params)
        return reply

    def _step_until(self, is_done: Callable[[], bool]) -> None:
        # Only `with` takes the lock: Ctrl-C just after an `acquire` call would leave it held for good.
        while not is_done():
            if self._stepping.locked():  # Its holder steps for everyone.
                time.sleep(_POLL_SECONDS)
                continue
            with self._stepping:
                if not is_done():
                    self._engine.step()

    def _abort(self, entries: Iterable[Request | Reply]) -> None:
        unfinished = [entry for entry in entries if isinstance(entry, Request) and entry.reply is None]
        if not unfinished or (assembly := self._assembly) is None:
            return
        for request in unfinished:
            assembly.engine.abort(request)
        if not self._stepping.locked():  # Otherwise the next step does it.
            with self._stepping:
                assembly.engine.settle()

    def _spread(self, params: Params, count: int) -> Sequence[SamplingParams]:
        if isinstance(params, SamplingParams | None):
            return [params or self.default_params] * count
        if not isinstance(params, Sequence) or not all(isinstance(item, SamplingParams) for item in params):
            raise OptionError(f"params must be SamplingParams or a list of them, not a {type(params).__name__}")
        if len(params) != count:
            raise OptionError(f"there are {len(params)} SamplingParams for {count} prompts; give one, or one for each")
        return params


def _as_list(items: Any) -> list[Any]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise RequestError(f"expected a list of prompts or messages, not a {type(items).__name__}; put it in a list")
    return list(items.tolist() if hasattr(items, "tolist") else items)
