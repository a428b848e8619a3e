"""From a request's body to the engine's requests. This work is slow, and stays off the event loop."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sooner.engine.engine import Engine
from sooner.engine.request import Request
from sooner.sampling.grammar import grammar_source
from sooner.sampling.params import SamplingParams
from sooner.sampling.structure import StructuredOutputs
from sooner.server.choices import ChatChoice, Choice, CompletionChoice
from sooner.server.errors import ApiError
from sooner.server.gate import check_json_shape
from sooner.server.grammar_trial import GrammarTrial
from sooner.server.protocol import ChatRequest, CompletionRequest, Conversation, Generation, Message, Tool, text_of
from sooner.server.sampling import check_schema_size, read_params
from sooner.server.settings import MAX_CHARACTERS_PER_TOKEN, MAX_OPTIONAL_PARTS, ServerSettings
from sooner.text import reasoning, tool_calls
from sooner.text.chat_template import Renderer
from sooner.text.tool_styles import STYLES, detect_style, spell_out_tools

COMPLETION_TOKENS = 16
"""OpenAI's default for /v1/completions."""
_OPTIONAL = re.compile(r"(?<!\()\?|\*|\{0*,|[(|:]\||\|\)")


def prompts_of(body: CompletionRequest) -> Sequence[Any]:
    is_list = not isinstance(body.prompt, str) and body.prompt and not isinstance(body.prompt[0], int)
    return body.prompt if is_list else [body.prompt]


class Prompter:
    def __init__(self, engine: Engine, defaults: SamplingParams, settings: ServerSettings, renderer: Renderer) -> None:
        self._engine = engine
        self._tokenizer = tokenizer = engine.tokenizer.with_renderer(renderer)
        self._max_model_len = engine.max_model_len
        self._defaults = replace(
            defaults if settings.uses_model_defaults else SamplingParams(), **settings.sampling_defaults
        )
        self._settings = settings
        self._trial = GrammarTrial(engine.model.vocab_size, tokenizer.added_tokens)
        style = (settings.tool_style or detect_style(tokenizer)) if tokenizer.template_mentions("tools") else None
        self._template_takes_tools = style is not None
        self._style = STYLES[style or "hermes"]
        tags = (tool_calls.OPEN, tool_calls.CLOSE, reasoning.OPEN, reasoning.CLOSE)
        self._tag_ids = {
            tag: ids[0] for tag in tags if len(ids := tokenizer.encode(tag, add_special_tokens=False)) == 1
        }

    def chat(self, body: ChatRequest, tenant: str | None) -> list[Choice]:
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs; set that to true", param="top_logprobs")
        params = self._params(
            body, tenant, self._defaults.max_tokens, logprobs=body.top_logprobs if body.logprobs else None
        )
        functions = _callable_functions(body)
        messages, text = self.render(body)
        tokens = self.encode(text, body.add_special_tokens)
        is_reasoning = self._settings.splits_reasoning and reasoning.is_inside_reasoning(text[-64:])
        structure = self._structure(body, functions, StructuredOutputs.from_option(params.structured_outputs))
        if structure and is_reasoning and reasoning.CLOSE in self._tag_ids:
            structure = replace(structure, starts_after=reasoning.CLOSE)
        elif structure:
            is_reasoning = False
        shown_tags = self._special_tags(has_tools=bool(functions)) if params.skip_special_tokens else set()
        params = replace(
            params, structured_outputs=structure, skip_special_tokens=params.skip_special_tokens and not shown_tags
        )
        names = [function["name"] for function in functions]
        return [
            ChatChoice(
                self._prepare(tokens, one),
                body,
                self._tokenizer,
                {"messages": messages} | self._tools_beside(body),
                reasoning.ReasoningSplitter(starts_inside=is_reasoning) if self._settings.splits_reasoning else None,
                self._style.parser(names) if names else None,
                shown_tags,
            )
            for one in params.split()
        ]

    def completion(self, body: CompletionRequest, tenant: str | None) -> list[Choice]:
        more = {"logprobs": body.logprobs}
        if body.echo and body.logprobs is not None:
            more["prompt_logprobs"] = body.logprobs
        only_echoes = body.echo and body.max_tokens == 0
        asked = body.model_copy(update={"max_tokens": 1}) if only_echoes else body
        params = self._params(asked, tenant, self._defaults.max_tokens or COMPLETION_TOKENS, **more)
        choices: list[Choice] = []
        for prompt in prompts_of(body):
            tokens = self.encode(prompt, body.add_special_tokens) if isinstance(prompt, str) else prompt
            choices += [
                CompletionChoice(self._prepare(tokens, one), body, self._tokenizer, prompt, only_echoes)
                for one in params.split()
            ]
        return choices

    def render(self, body: Conversation) -> tuple[list[dict[str, Any]], str]:
        """The messages as the template gets them, and its text."""
        messages = [_plain_message(message) for message in body.messages]
        tools = [tool.model_dump(exclude_none=True) for tool in body.tools]
        variables = {
            "add_generation_prompt": body.add_generation_prompt,
            "continue_final_message": body.continue_final_message,
        }
        for name in ("reasoning_effort", "documents"):
            variables |= {} if getattr(body, name) is None else {name: getattr(body, name)}
        if body.documents and not self._tokenizer.template_mentions("documents"):
            raise ApiError("this model's chat template takes no documents; put them in a message", param="documents")
        variables |= {"enable_thinking": False} if body.reasoning_effort == "none" else {}
        variables = {**self._settings.template_kwargs, **variables, **body.chat_template_kwargs}
        if self._template_takes_tools:
            return messages, self._tokenizer.render_chat(messages, **{"tools": tools or None, **variables})
        messages = spell_out_tools(messages, [] if getattr(body, "tool_choice", None) == "none" else tools)
        return messages, self._tokenizer.render_chat(messages, **variables)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        self._check_size("prompt", text)
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _prepare(self, tokens: Sequence[int], params: SamplingParams) -> Request:
        self._check_cost(StructuredOutputs.from_option(params.structured_outputs), params.cache_salt)
        request = self._engine.prepare(tokens, params, stream=True)
        if grammar := request.policy.grammar:
            # The first mask is often the costliest, and in the engine the whole batch would wait for it.
            grammar.at().mask(np.zeros(self._engine.model.vocab_size, np.float32))
        return request

    def _check_cost(self, structure: StructuredOutputs | None, salt: str | None) -> None:
        try:
            source = structure and grammar_source(structure)
        except Exception:  # The engine will say what is wrong with it.
            return
        if source and len(_OPTIONAL.findall(source)) > MAX_OPTIONAL_PARTS:
            raise ApiError(f"the schema or grammar has more than {MAX_OPTIONAL_PARTS:,} optional parts; simplify it")
        if source and not self._trial.passes(source, salt):
            raise ApiError("the schema or grammar is too deep or too costly to compile; simplify it")

    def _tools_beside(self, body: ChatRequest) -> dict[str, Any]:
        """The tools, for a recording, unless they are spelled out in the messages."""
        are_separate = body.tools and self._template_takes_tools
        return {"tools": [tool.model_dump(exclude_none=True) for tool in body.tools]} if are_separate else {}

    def _special_tags(self, *, has_tools: bool) -> set[int]:
        """The tags that the parsers need, and that would be skipped as special tokens."""
        tags = [tool_calls.OPEN, tool_calls.CLOSE] if has_tools else []
        tags += [reasoning.OPEN, reasoning.CLOSE] if self._settings.splits_reasoning else []
        return {token for tag, token in self._tag_ids.items() if tag in tags and self._tokenizer.is_special(token)}

    def _params(self, body: Generation, tenant: str | None, default_tokens: int | None, **more: Any) -> SamplingParams:
        limits = (body.max_completion_tokens, body.max_tokens, default_tokens)
        limit = next((limit for limit in limits if limit is not None), None)
        params = read_params(body, self._defaults, tenant, max_tokens=None if limit == -1 else limit, **more)
        if isinstance(params.prediction, str):
            self._check_size("prediction", params.prediction)
            params = replace(params, prediction=self._tokenizer.encode(params.prediction, add_special_tokens=False))
        return params

    def _check_size(self, what: str, text: str) -> None:
        if len(text) > (most := MAX_CHARACTERS_PER_TOKEN * self._max_model_len):
            raise ApiError(
                f"the {what} has {len(text):,} characters, and a context of {self._max_model_len:,} tokens "
                f"takes at most {most:,}; shorten it",
                code="context_length_exceeded",
            )

    def _structure(
        self, body: ChatRequest, functions: list[dict[str, Any]], asked: StructuredOutputs | None
    ) -> StructuredOutputs | None:
        """A call if one is required. Otherwise the form asked for; if that is JSON, a call may take its place."""
        schema = None
        if body.tool_choice == "auto" and asked and (asked.json or asked.json_object):
            schema = asked.json or '{"type": "object"}'
        if not functions or (body.tool_choice == "auto" and schema is None):
            return asked
        several = body.parallel_tool_calls and not isinstance(body.tool_choice, Tool)
        grammar = self._style.grammar(functions, self._tokenizer, several=several, or_schema=schema)
        check_schema_size(grammar, "tools")
        return StructuredOutputs(grammar=grammar)


def _callable_functions(body: ChatRequest) -> list[dict[str, Any]]:
    functions = [tool.function.model_dump(exclude_none=True) for tool in body.tools]
    if isinstance(body.tool_choice, Tool):
        functions = [function for function in functions if function["name"] == body.tool_choice.function.name]
    if not functions and body.tool_choice not in ("auto", "none"):
        raise ApiError("tool_choice asks for a function that is not among the tools; add it there", param="tool_choice")
    return [] if body.tool_choice == "none" else functions


def _plain_message(message: Message) -> dict[str, Any]:
    plain = {**(message.model_extra or {}), "role": message.role, "content": text_of(message.content)}
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.function.name, "arguments": _parsed(call.function.arguments)},
        }
        for call in message.tool_calls
    ]
    return plain | {"tool_calls": calls} if calls else plain


def _parsed(arguments: Any) -> Any:
    """Templates want the arguments as an object."""
    if not isinstance(arguments, str):
        return arguments
    try:
        check_json_shape(arguments.encode())
        return json.loads(arguments or "{}")
    except (ValueError, ApiError):
        return arguments
