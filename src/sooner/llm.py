"""The public face: load, generate, chat, stream."""

import logging
import operator
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import fields
from numbers import Integral
from typing import Any, Self

from sooner.engine.engine import Engine
from sooner.engine.request import Request
from sooner.errors import OptionError, RequestError, SoonerError
from sooner.loading.assembly import Assembly, assemble
from sooner.options import Options
from sooner.replies import Piece, Reply
from sooner.sampling.params import SamplingParams

logger = logging.getLogger("sooner")

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model with its drafters. Threads may share one: their requests join the same batch.

    `model` is a Hub name or a folder. docs/reference.md lists the options.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        assembly = assemble(model, Options.from_keywords(options))
        self._assembly: Assembly | None = assembly
        self._stepping = threading.Lock()
        self._shut_down = weakref.finalize(self, assembly.close)
        self.tokenizer = assembly.engine.tokenizer
        self.settings = assembly.settings
        """One line on the weights, kernels, threads, memory and drafters in use."""
        known = {field.name for field in fields(SamplingParams)}
        self.default_params = SamplingParams(**{k: v for k, v in assembly.sampling_defaults.items() if k in known})
        """From the model's generation_config.json; used where a call gives no parameters."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Save the draft store, if any, and free the model. This also happens at exit."""
        with self._stepping:
            self._assembly = None
            self._shut_down()

    def generate(self, prompts: Prompt | Iterable[Prompt], params: Params = None) -> list[Reply]:
        """Continue each text or list of token ids.

        In a list of prompts, one that fails gets a reply with its `error`; a lone prompt raises RequestError.
        """
        items = prompts if isinstance(prompts, str) else _as_list(prompts)
        is_lone = isinstance(items, str) or (len(items) > 0 and isinstance(items[0], Integral))
        return self._complete([items] if is_lone else items, params, self._encode, is_lone)

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Reply]:
        """Answer one conversation, or each of a list. Errors are reported as by `generate`."""
        items = _as_list(messages)
        is_lone = len(items) > 0 and isinstance(items[0], Mapping)
        template_kwargs = chat_template_kwargs or {}
        return self._complete(
            [items] if is_lone else items,
            params,
            lambda item: self.tokenizer.encode_chat(item, **template_kwargs),
            is_lone,
        )

    def stream(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[Piece, None, None]:
        """A piece of text for each token, as it comes; the last carries the reply. Closing it early aborts."""
        if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            tokens = self.tokenizer.encode_chat(prompt, **chat_template_kwargs or {})  # type: ignore[arg-type]
        else:
            tokens = self._encode(prompt)
        [params] = self._spread(params, 1)
        return self._pieces(self._engine.prepare(tokens, params, stream=True))

    @property
    def _engine(self) -> Engine:
        if self._assembly is None:
            raise SoonerError("this LLM is closed; make another")
        return self._assembly.engine

    def _pieces(self, request: Request) -> Generator[Piece, None, None]:
        self._engine.add(request)
        try:
            while True:
                self._step_until(lambda: bool(request.pieces))
                piece = request.pieces.popleft()
                if piece.reply and piece.reply.error:
                    raise RequestError(piece.reply.error)
                yield piece
                if piece.reply:
                    return
        finally:
            self._abort([request])

    def _complete(
        self, items: Sequence[Any], params: Params, encode: Callable[[Any], list[int]], is_lone: bool
    ) -> list[Reply]:
        entries: list[Request | Reply] = []
        for item, item_params in zip(items, self._spread(params, len(items)), strict=True):
            try:
                entries.append(self._engine.prepare(encode(item), item_params))
            except RequestError as error:
                entries.append(Reply(error=str(error)))
        requests = [entry for entry in entries if isinstance(entry, Request)]
        try:
            for request in requests:
                self._engine.add(request)
            replies = [self._await(entry) if isinstance(entry, Request) else entry for entry in entries]
        finally:
            self._abort(requests)
        for index, reply in enumerate(replies):
            if reply.error and is_lone:
                raise RequestError(reply.error)
            if reply.error:
                logger.warning("request %d failed: %s", index, reply.error)
        return replies

    def _await(self, request: Request) -> Reply:
        self._step_until(lambda: request.reply is not None)
        assert request.reply is not None
        return request.reply

    def _step_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            # Whoever holds the lock steps for everyone; the timeout lets the others see that they are served.
            if self._stepping.acquire(timeout=0.01):
                try:
                    if not is_done():
                        self._engine.step()
                finally:
                    self._stepping.release()

    def _abort(self, requests: Sequence[Request]) -> None:
        unfinished = [request for request in requests if request.reply is None]
        if not unfinished or (assembly := self._assembly) is None:
            return
        for request in unfinished:
            assembly.engine.abort(request)
        if self._stepping.acquire(blocking=False):  # Otherwise the next step does it.
            try:
                assembly.engine.settle()
            finally:
                self._stepping.release()

    def _encode(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt)
        try:
            return [operator.index(token) for token in prompt]
        except TypeError:
            raise RequestError("a prompt must be text or a list of token ids; for messages, use chat") from None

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
