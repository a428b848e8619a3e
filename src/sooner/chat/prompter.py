"""From a job to a prompt's token ids and options. This work is slow, and stays off the event loop."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sooner.chat.errors import BodyError
from sooner.chat.job import ChatJob, Tool
from sooner.chat.limits import MAX_CHARACTERS_PER_TOKEN
from sooner.chat.tools import allows_text, call_grammar, callable_tools, fixed_texts
from sooner.errors import PromptTooLongError
from sooner.sampling.params import SamplingParams
from sooner.text.formats.families import harmony
from sooner.text.spelled_tools import function_of, parse_arguments, spell_out_tools
from sooner.text.substitutes import MaskedText, mended
from sooner.text.tokenizer import ChatPrompt, Tokenizer

EFFORT_TOKENS = {"minimal": 256, "low": 1024, "medium": 8192}
"""The reasoning's budget at each effort, for a template that knows no efforts."""


@dataclass(frozen=True)
class Prepared:
    tokens: list[int]
    """For a chat, a `ChatPrompt`, with which an `AnswerReader` reads the replies."""
    params: SamplingParams
    asked: dict[str, Any]
    """The prompt, as a recording holds it."""


class Prompter:
    def __init__(
        self, tokenizer: Tokenizer, max_model_len: int, template_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self._max_model_len = max_model_len
        self._most_characters = MAX_CHARACTERS_PER_TOKEN * max_model_len
        self._template_kwargs = template_kwargs or {}

    def chat(self, job: ChatJob) -> Prepared:
        job = _with_mended_tools(job)
        tools = callable_tools(job)
        asked, text = self.render(job)
        prompt = self.encode(text, job.add_special_tokens)
        assert isinstance(prompt, ChatPrompt)
        params = replace(self._encode_prediction(job.params), thinking_token_budget=self._budget(job))
        outline = replace(
            prompt.outline, tools={tool.name: tool.parameters for tool in tools}, several_calls=job.several_calls
        )
        if grammar := call_grammar(job, tools, self._tokenizer):
            params = replace(params, structured_outputs=grammar)
            outline = replace(outline, has_call_grammar=True, may_be_text=allows_text(job))
        elif tools and not params.structured_outputs:
            outline = replace(outline, fixed_texts=fixed_texts(tools, self._tokenizer))
        elif job.tools and not tools:
            params = self._without_calls(params)
        return Prepared(ChatPrompt(prompt, outline), params, asked)

    def completion(self, prompt: str | Sequence[int], params: SamplingParams, add_special_tokens: bool) -> Prepared:
        tokens = self.encode(prompt, add_special_tokens) if isinstance(prompt, str) else list(prompt)
        return Prepared(tokens, self._encode_prediction(params), {"prompt": prompt})

    def render(self, job: ChatJob) -> tuple[dict[str, Any], MaskedText]:
        """The chat as a recording holds it, and the prompt for `encode`."""
        messages = [_with_parsed_arguments(message) for message in job.messages]
        spells_tools = not self._tokenizer.format.takes_tools
        tools = [] if spells_tools and job.tool_choice == "none" else [tool.to_dict() for tool in job.tools]
        variables = {"tools": tools or None, **self._variables(job)}
        if variables.get("documents") and not self._tokenizer.template_mentions("documents"):
            raise BodyError("this model's chat template takes no documents; put them in a message", param="documents")
        prompt = self._tokenizer.chat_prompt(messages, variables, spell_tools=spells_tools)
        if spells_tools:
            return {"messages": spell_out_tools(messages, tools)}, prompt
        return {"messages": messages} | ({"tools": tools} if tools else {}), prompt

    def encode(self, prompt: str | MaskedText, add_special_tokens: bool) -> list[int]:
        self.check_size(prompt if isinstance(prompt, str) else prompt.text)
        return self._tokenizer.encode(prompt, add_special_tokens=add_special_tokens)

    def check_size(self, prompt: str) -> None:
        if len(prompt) > self._most_characters:
            excess = f"{len(prompt)} characters > {self._most_characters}"
            raise PromptTooLongError.of(excess, self._max_model_len, "shorten it")

    def _variables(self, job: ChatJob) -> dict[str, Any]:
        variables = dict(self._template_kwargs)
        if job.effort is not None:
            nearest = harmony.NEAREST_EFFORTS if self._tokenizer.format.frames_turns else {}
            variables |= {
                "reasoning_effort": nearest.get(job.effort, job.effort),
                "enable_thinking": job.effort != "none",
            }
        if job.thinking is not None:
            variables["enable_thinking"] = job.thinking
        return variables | dict(job.template_variables)

    def _budget(self, job: ChatJob) -> int | None:
        """Where the template cannot do as the job asks, a budget does."""
        if job.params.thinking_token_budget is not None:
            return job.params.thinking_token_budget
        if self._variables(job).get("enable_thinking") is False:
            return None if self._tokenizer.template_mentions("enable_thinking") else 0
        return None if self._tokenizer.template_mentions("reasoning_effort") else EFFORT_TOKENS.get(job.effort or "")

    def _without_calls(self, params: SamplingParams) -> SamplingParams:
        """The prompt keeps its tools, so that it stays in the cache, and the model may be tempted."""
        token = self._tokenizer.marks.ids.get(self._tokenizer.format.calls.opening)
        return params if token is None else replace(params, logit_bias={**(params.logit_bias or {}), token: -math.inf})

    def _encode_prediction(self, params: SamplingParams) -> SamplingParams:
        if isinstance(params.prediction, str):
            if len(params.prediction) > (most := self._most_characters):
                raise BodyError(f"the prediction has more than {most:,} characters; shorten it", param="prediction")
            params = replace(params, prediction=self._tokenizer.encode(params.prediction, add_special_tokens=False))
        return params


def _with_mended_tools(job: ChatJob) -> ChatJob:
    tools = [Tool(**mended(vars(tool))) for tool in job.tools]
    return replace(job, tools=tools, forced_tool=mended(job.forced_tool))


def _with_parsed_arguments(message: Mapping[str, Any]) -> dict[str, Any]:
    """What is no call is left for the template's fitting to refuse."""
    given = message.get("tool_calls")
    calls = [
        {
            "id": call.get("id") if function else None,
            "type": "function",
            "function": {"name": function.get("name"), "arguments": parse_arguments(function.get("arguments", {}))},
        }
        for call in (given if isinstance(given, list | tuple) else ())
        for function in [function_of(call)]
    ]
    return {**message, "tool_calls": calls} if calls else dict(message)
