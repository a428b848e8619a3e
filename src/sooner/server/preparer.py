"""From a job to the engine's requests. This work is slow, and stays off the event loop."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from sooner.chat.answers import AnswerReader
from sooner.chat.job import ChatJob
from sooner.chat.limits import MAX_CHARACTERS_PER_TOKEN
from sooner.chat.prompter import Prepared, Prompter
from sooner.engine.call import Call
from sooner.engine.engine import Engine
from sooner.engine.request import Request
from sooner.sampling.params import SamplingParams
from sooner.server.outputs import Output
from sooner.server.settings import ServerSettings
from sooner.text.infill import Gap, Infiller
from sooner.text.tokenizer import ChatPrompt

logger = logging.getLogger("sooner")


class Preparer:
    def __init__(self, engine: Engine, defaults: SamplingParams, settings: ServerSettings) -> None:
        self._engine = engine
        self.tokenizer = engine.tokenizer
        defaults = replace(defaults, **settings.sampling_defaults)
        self.defaults = replace(defaults, n=1, logprobs=None)  # The response's shape follows the body alone.
        tokenizer = engine.tokenizer.with_parsers(settings.tool_parser, settings.reasoning_parser)
        if tokenizer.format.has_unknown_calls:
            logger.warning(
                "the chat template has tools in a format that Sooner does not know, so the model is asked for calls in "
                "Hermes's format, which it may follow less well; if it writes a known one, give --tool-call-parser"
            )
        self.prompter = Prompter(tokenizer, engine.max_model_len, settings.template_kwargs)

    def chat(self, job: ChatJob, call: Call) -> list[Output]:
        prepared = self.prompter.chat(job)
        prompt = prepared.tokens
        assert isinstance(prompt, ChatPrompt)
        return [
            Output(self._request(prompt, one, call), prepared.asked, AnswerReader(self.tokenizer, prompt, one))
            for one in prepared.params.split()
        ]

    def count(self, job: ChatJob) -> int:
        return len(self.prompter.encode(self.prompter.render(job)[1], job.add_special_tokens))

    def plain(self, prepared: Prepared, call: Call) -> list[Output]:
        return [Output(self._request(prepared.tokens, one, call), prepared.asked) for one in prepared.params.split()]

    def infill(self, gap: Gap, params: SamplingParams) -> tuple[Prepared, bool]:
        """Also says whether other files were left out, to leave the reply its room."""
        infiller, context = self._infiller, self._engine.max_model_len
        self.prompter.check_size(gap.prefix + gap.suffix)
        room = context - min(params.max_tokens or context, context // 4)
        tokens, is_cut = infiller.prompt(gap, room, MAX_CHARACTERS_PER_TOKEN * room)
        stops = tuple(dict.fromkeys([*(params.stop_token_ids or ()), *infiller.ending_ids]))
        return self.prompter.completion(tokens, replace(params, stop_token_ids=stops), False), is_cut

    @cached_property
    def _infiller(self) -> Infiller:
        return Infiller(self.tokenizer)

    def _request(self, tokens: Sequence[int], params: SamplingParams, call: Call) -> Request:
        request = self._engine.prepare(tokens, params, stream=True)
        request.join(call)
        return request
