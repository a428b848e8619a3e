"""From a request's body to a prompt's token ids and options. This work is slow, and stays off the event loop."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from sooner.chat.answers import AnswerReader
from sooner.chat.errors import BodyError
from sooner.chat.limits import MAX_CHARACTERS_PER_TOKEN, check_json_shape, check_schema_size
from sooner.chat.protocol import ChatRequest, CompletionRequest, Conversation, Message, Tool, text_of
from sooner.sampling.params import SamplingParams
from sooner.sampling.structure import StructuredOutputs
from sooner.text import reasoning, tool_calls
from sooner.text.spelled_tools import spell_out_tools
from sooner.text.substitutes import MaskedText
from sooner.text.tokenizer import Tokenizer
from sooner.text.tool_styles import STYLES, detect_style


@dataclass(frozen=True)
class ChatJob:
    tokens: list[int]
    params: SamplingParams
    asked: dict[str, Any]
    """The prompt, as a recording holds it."""
    new_reader: Callable[[], AnswerReader]
    """Each of the `n` replies needs its own."""


class Prompter:
    def __init__(
        self,
        tokenizer: Tokenizer,
        max_model_len: int,
        *,
        tool_style: str | None = None,
        splits_reasoning: bool = True,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """Without `tool_style`, the chat template's own applies."""
        self._tokenizer = tokenizer
        self._max_model_len = max_model_len
        self._splits_reasoning = splits_reasoning
        self._template_kwargs = template_kwargs or {}
        style = (tool_style or detect_style(tokenizer)) if tokenizer.template_mentions("tools") else None
        self._template_takes_tools = style is not None
        self._style = STYLES[style or "hermes"]
        tags = (tool_calls.OPEN, tool_calls.CLOSE, reasoning.OPEN, reasoning.CLOSE)
        self._tag_ids = {
            tag: ids[0] for tag in tags if len(ids := tokenizer.encode(tag, add_special_tokens=False)) == 1
        }

    def chat(self, body: ChatRequest, params: SamplingParams) -> ChatJob:
        """`params` are those that `read_params` gave for the body."""
        params = self._encode_prediction(params)
        functions = _callable_functions(body)
        messages, prompt = self.render(body)
        tokens = self.encode(prompt, body.add_special_tokens)
        is_reasoning = self._splits_reasoning and reasoning.is_inside_reasoning(prompt.text[-64:])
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

        def new_reader() -> AnswerReader:
            splitter = reasoning.ReasoningSplitter(starts_inside=is_reasoning) if self._splits_reasoning else None
            parser = self._style.parser(names) if names else None
            return AnswerReader(self._tokenizer, splitter, parser, shown_tags, body.parallel_tool_calls)

        return ChatJob(tokens, params, {"messages": messages} | self._tools_beside(body), new_reader)

    def completion(self, body: CompletionRequest, params: SamplingParams) -> tuple[list[list[int]], SamplingParams]:
        """The token ids of each prompt."""
        prompts = [self.encode(one, body.add_special_tokens) if isinstance(one, str) else one for one in body.prompts]
        return prompts, self._encode_prediction(params)

    def plain_reader(self) -> AnswerReader:
        """For a completion, all of which is content."""
        return AnswerReader(self._tokenizer, None, None, frozenset(), several_calls=False)

    def render(self, body: Conversation) -> tuple[list[dict[str, Any]], MaskedText]:
        """The messages as a recording holds them, and the prompt for `encode`."""
        messages = [_plain_message(message) for message in body.messages]
        tools = [tool.model_dump(exclude_none=True) for tool in body.tools]
        variables = {
            "add_generation_prompt": body.add_generation_prompt,
            "continue_final_message": body.continue_final_message,
        }
        for name in ("reasoning_effort", "documents"):
            variables |= {} if getattr(body, name) is None else {name: getattr(body, name)}
        if body.documents and not self._tokenizer.template_mentions("documents"):
            raise BodyError("this model's chat template takes no documents; put them in a message", param="documents")
        variables |= {} if body.reasoning_effort is None else {"enable_thinking": body.reasoning_effort != "none"}
        variables = {**self._template_kwargs, **variables, **body.chat_template_kwargs}
        spells_tools = not self._template_takes_tools
        if spells_tools and getattr(body, "tool_choice", None) == "none":
            tools = []
        prompt = self._tokenizer.chat_prompt(messages, {"tools": tools or None, **variables}, spell_tools=spells_tools)
        return spell_out_tools(messages, tools) if spells_tools else messages, prompt

    def encode(self, prompt: str | MaskedText, add_special_tokens: bool) -> list[int]:
        self._check_size("prompt", prompt if isinstance(prompt, str) else prompt.text)
        return self._tokenizer.encode(prompt, add_special_tokens=add_special_tokens)

    def _tools_beside(self, body: ChatRequest) -> dict[str, Any]:
        """The tools, for a recording, unless they are spelled out in the messages."""
        are_separate = body.tools and self._template_takes_tools
        return {"tools": [tool.model_dump(exclude_none=True) for tool in body.tools]} if are_separate else {}

    def _special_tags(self, *, has_tools: bool) -> set[int]:
        """The tags that the parsers need, and that would be skipped as special tokens."""
        tags = [tool_calls.OPEN, tool_calls.CLOSE] if has_tools else []
        tags += [reasoning.OPEN, reasoning.CLOSE] if self._splits_reasoning else []
        return {token for tag, token in self._tag_ids.items() if tag in tags and self._tokenizer.is_special(token)}

    def _encode_prediction(self, params: SamplingParams) -> SamplingParams:
        if isinstance(params.prediction, str):
            self._check_size("prediction", params.prediction)
            params = replace(params, prediction=self._tokenizer.encode(params.prediction, add_special_tokens=False))
        return params

    def _check_size(self, what: str, text: str) -> None:
        if len(text) > (most := MAX_CHARACTERS_PER_TOKEN * self._max_model_len):
            raise BodyError(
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
        raise BodyError(
            "tool_choice asks for a function that is not among the tools; add it there", param="tool_choice"
        )
    return [] if body.tool_choice == "none" else functions


def _plain_message(message: Message) -> dict[str, Any]:
    plain = {
        **(message.model_extra or {}),
        "role": message.role,
        "content": text_of(message.content) or message.refusal,
    }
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
    except ValueError:
        return arguments
