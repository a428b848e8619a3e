"""From a request's body to its choices. This work is slow, and stays off the event loop."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from sooner.chat.answers import AnswerReader
from sooner.chat.prompter import Prompter
from sooner.chat.protocol import ChatRequest, CompletionRequest
from sooner.chat.sampling import read_params
from sooner.engine.call import Call
from sooner.engine.engine import Engine
from sooner.engine.request import Request
from sooner.sampling.params import SamplingParams
from sooner.server.choices import ChatChoice, Choice, CompletionChoice
from sooner.server.settings import ServerSettings
from sooner.text.tokenizer import ChatPrompt

logger = logging.getLogger("sooner")

COMPLETION_TOKENS = 16
"""OpenAI's default for /v1/completions."""


class ChoiceMaker:
    def __init__(self, engine: Engine, defaults: SamplingParams, settings: ServerSettings) -> None:
        self._engine = engine
        defaults = replace(defaults, **settings.sampling_defaults)
        self._defaults = replace(defaults, n=1, logprobs=None)  # The response's shape follows the body alone.
        tokenizer = engine.tokenizer.with_parsers(settings.tool_parser, settings.reasoning_parser)
        if tokenizer.format.has_unknown_calls:
            logger.warning(
                "the chat template has tools in a format that Sooner does not know, so the model is asked for calls in "
                "Hermes's format, which it may follow less well; if it writes a known one, give --tool-call-parser"
            )
        self.prompter = Prompter(tokenizer, engine.max_model_len, settings.template_kwargs)

    def chat(self, body: ChatRequest, tenant: str | None) -> list[Choice]:
        job = self.prompter.chat(body.to_job(read_params(body, self._defaults, tenant)))
        assert isinstance(job.tokens, ChatPrompt)
        tokenizer = self._engine.tokenizer
        call = Call(tenant)
        return [
            ChatChoice(
                self._prepare(job.tokens, one, call),
                body,
                tokenizer,
                job.asked,
                AnswerReader(tokenizer, job.tokens, one),
            )
            for one in job.params.split()
        ]

    def completion(self, body: CompletionRequest, tenant: str | None) -> list[Choice]:
        only_echoes = body.echo and body.max_tokens == 0
        asked = body.model_copy(update={"max_tokens": 1}) if only_echoes else body
        if all(length is None for length in (body.max_tokens, self._defaults.max_tokens)):
            asked = body.model_copy(update={"max_tokens": COMPLETION_TOKENS})
        params = read_params(asked, self._defaults, tenant)
        call, tokenizer, choices = Call(tenant), self._engine.tokenizer, list[Choice]()
        for prompt in body.prompts:
            prepared = self.prompter.completion(prompt, params, body.add_special_tokens)
            params = prepared.params  # The prediction is encoded once.
            requests = [self._prepare(prepared.tokens, one, call) for one in params.split()]
            echo = "" if not body.echo else prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
            choices += [CompletionChoice(request, body, tokenizer, prepared.asked, echo) for request in requests]
        return choices

    def _prepare(self, tokens: Sequence[int], params: SamplingParams, call: Call) -> Request:
        request = self._engine.prepare(tokens, params, stream=True)
        request.join(call)
        return request
