"""From a call's arguments to the engine's requests, which are not yet added."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

from sooner.chat.prompter import Prompter
from sooner.engine.call import Call
from sooner.engine.request import Request
from sooner.errors import OptionError, RequestError
from sooner.library.keywords import Sampling, Shaping
from sooner.library.loaded import Loaded
from sooner.library.reading import Reading
from sooner.replies import Reply
from sooner.sampling.params import SamplingParams
from sooner.system.imports import require
from sooner.text.encoding import encode_plain, is_conversation

logger = logging.getLogger("sooner")

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
Job = tuple[Prompt | Conversation, SamplingParams | None] | Reply
Entry = Reading | Reply
"""A reply that is to come, or one that failed at once."""

_Encode = Callable[[Any, SamplingParams], tuple[list[int], SamplingParams]]

READ_AHEAD_BATCHES = 8
"""Enough that the batch stays full while a long answer holds back the replies behind it."""


class Order(NamedTuple):
    """All the replies that one call of `generate` or `chat` asks for."""

    entries: list[Entry]
    is_lone: bool
    """Whether the caller gave one prompt and not a list, so that a failure is raised."""

    def replies(self) -> list[Reply]:
        """Once its requests have ended."""
        replies = [reply_of(entry) for entry in self.entries]
        for index, reply in enumerate(replies):
            if reply.error and self.is_lone:
                raise RequestError(reply.error)
            if reply.error:
                logger.warning("request %d failed: %s", index, reply.error)
        return replies


def requests_of(entries: Iterable[Entry]) -> list[Request]:
    return [entry.request for entry in entries if isinstance(entry, Reading)]


def reply_of(entry: Entry) -> Reply:
    return entry if isinstance(entry, Reply) else entry.whole()


class Orders:
    """Checks and encodes the prompts of each kind of call. Any thread may use it."""

    def __init__(self, loaded: Loaded) -> None:
        self._loaded = loaded
        self._tokenizer = loaded.tokenizer

    def generate(self, prompts: Any, sampling: Sampling) -> Order:
        items = prompts if isinstance(prompts, str) else _as_list(prompts)
        are_messages = all(isinstance(item, Mapping) for item in items)  # One mistake, not a batch of them.
        is_lone = isinstance(items, str) or (len(items) > 0 and (isinstance(items[0], Integral) or are_messages))
        return self._order([items] if is_lone else items, sampling, self._plain, is_lone)

    def chat(self, messages: Any, sampling: Sampling, shaping: Shaping) -> Order:
        items = messages if isinstance(messages, str) else _as_list(messages)
        is_lone = isinstance(items, str) or (len(items) > 0 and isinstance(items[0], Mapping))
        return self._order([items] if is_lone else items, sampling, partial(self._chat, shaping), is_lone)

    def stream(self, prompt: Any, sampling: Sampling, shaping: Shaping) -> Reading:
        [params] = self._spread(sampling, 1)
        if params.n > 1:
            raise OptionError(f"a stream holds one reply, not n={params.n}; stream each of params.split()")
        [reading] = self._readings(prompt, params, partial(self._either, shaping), Call())
        return reading

    def job(self, job: Job, call: Call) -> Sequence[Entry]:
        if isinstance(job, Reply):
            return [job]
        if not (isinstance(job, tuple) and len(job) == 2):
            raise OptionError(f"a job must be a pair (prompt, params), not a {type(job).__name__}")
        [params] = self._spread(Sampling(job[1]), 1)
        return self._entries(job[0], params, partial(self._either, Shaping()), call)

    def _order(self, items: Sequence[Any], sampling: Sampling, encode: _Encode, is_lone: bool) -> Order:
        call, pairs = Call(), zip(items, self._spread(sampling, len(items)), strict=True)
        return Order([entry for item, params in pairs for entry in self._entries(item, params, encode, call)], is_lone)

    def _spread(self, sampling: Sampling, count: int) -> list[SamplingParams]:
        return sampling.spread(count, self._loaded.default_params, self._tokenizer)

    def _entries(self, item: Any, params: SamplingParams, encode: _Encode, call: Call) -> Sequence[Entry]:
        try:
            return self._readings(item, params, encode, call)
        except RequestError as error:
            return [Reply(error=str(error)) for _ in range(params.n)]

    def _readings(self, item: Any, params: SamplingParams, encode: _Encode, call: Call) -> list[Reading]:
        engine = self._loaded.engine
        tokens, steered = encode(item, params)
        requests = [engine.prepare(tokens, one, stream=True) for one in steered.split()]
        for request in requests:
            request.join(call)
        return [Reading(request, self._tokenizer, params) for request in requests]

    def _plain(self, prompt: Any, params: SamplingParams) -> tuple[list[int], SamplingParams]:
        return encode_plain(self._tokenizer, prompt), params

    def _chat(self, shaping: Shaping, messages: Any, params: SamplingParams) -> tuple[list[int], SamplingParams]:
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        variables = dict(shaping.chat_template_kwargs or {})
        if not shaping.needs_prompter:
            return self._tokenizer.outlined_chat(messages, variables), params
        require("pydantic", "a chat with tools or a switch for reasoning", RequestError)
        from sooner.chat.entries import prepare_chat

        prompter = Prompter(self._tokenizer, self._loaded.max_model_len)
        prepared = prepare_chat(prompter, vars(shaping) | {"chat_template_kwargs": variables}, messages, params)
        return prepared.tokens, prepared.params

    def _either(self, shaping: Shaping, prompt: Any, params: SamplingParams) -> tuple[list[int], SamplingParams]:
        if is_conversation(prompt):
            return self._chat(shaping, prompt, params)
        if shaping.needs_prompter:
            raise RequestError(
                "tools and enable_thinking need a conversation, and a text is continued as it is; "
                "give [{'role': 'user', 'content': text}]"
            )
        return self._plain(prompt, params)


def _as_list(items: Any) -> list[Any]:
    if isinstance(items, bytes | Mapping) or not isinstance(items, Iterable):
        raise RequestError(f"expected a list of prompts or messages, not a {type(items).__name__}; put it in a list")
    return list(items.tolist() if hasattr(items, "tolist") else items)
