"""The body of OpenAI's responses, and the job that it states. Stored items have already been put into its input."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Discriminator, Field, StrictInt, model_validator

from sooner.chat import limits
from sooner.chat.conversation import Content, Function, text_of
from sooner.chat.errors import BodyError
from sooner.chat.fields import HOSTED, ONLY_TEXT, UNTAGGED, Body, Unsupported, of_type, refused
from sooner.chat.job import ChatJob, Tool
from sooner.chat.protocol import LoneChat, ResponseFormat
from sooner.sampling.params import SamplingParams
from sooner.server.apis import history

CUSTOM_ARGUMENT = "input"
"""Models know only functions, so a custom tool is one that takes a single string."""
_CUSTOM_SCHEMA = {"type": "object", "properties": {CUSTOM_ARGUMENT: {"type": "string"}}, "required": [CUSTOM_ARGUMENT]}
_NOT_HOSTED = f'{HOSTED} (in Codex, set web_search = "disabled")'


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class MessageItem(Body):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class ReasoningPart(Body):
    text: str


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: list[ReasoningPart] = Field(default=[], fail_fast=True)
    summary: list[ReasoningPart] = Field(default=[], fail_fast=True)
    encrypted_content: str = ""

    def to_text(self) -> str:
        content, summary = ("\n".join(part.text for part in parts) for parts in (self.content, self.summary))
        return content or history.unpack(self.encrypted_content) or summary


class CallItem(Body):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = "{}"
    input: str = ""

    def to_call(self) -> dict[str, Any]:
        arguments = self.arguments if self.type == "function_call" else {CUSTOM_ARGUMENT: self.input}
        return history.past_call(self.call_id, _flat_name(self.namespace, self.name), arguments)


class OutputItem(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | OutputItem,
    Discriminator("type"),
    UNTAGGED,
    of_type(
        *("message", "reasoning", "function_call", "custom_tool_call"),
        *("function_call_output", "custom_tool_call_output"),
        remedy=ONLY_TEXT,
    ),
]


@dataclass
class _Turn:
    """The items that make one message of the assistant."""

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)


def _messages(items: list[Item]) -> list[dict[str, Any]]:
    turns: list[_Turn | dict[str, Any]] = []
    for item in items:
        if isinstance(item, OutputItem):
            turns.append(history.tool_message(item.call_id, text_of(item.output)))
        elif isinstance(item, MessageItem) and item.role != "assistant":
            turns.append({"role": item.role, "content": text_of(item.content)})
        else:
            turn = turns[-1] if turns else None
            # Nothing may come between calls and their results.
            if not isinstance(turn, _Turn) or (turn.texts and not turn.calls and not isinstance(item, CallItem)):
                turns.append(turn := _Turn())
            if isinstance(item, MessageItem):
                turn.texts.append(text_of(item.content))
            elif isinstance(item, ReasoningItem):
                turn.thoughts.append(item.to_text())
            else:
                turn.calls.append(item.to_call())
    return [history.assistant_message(t.texts, t.thoughts, t.calls) if isinstance(t, _Turn) else t for t in turns]


class CustomFormat(Body):
    type: Literal["text", "grammar"] = "text"
    syntax: str = ""
    definition: str = ""


class OwnTool(Function):
    type: Literal["function", "custom"]
    format: CustomFormat | None = None

    def to_tool(self, name: str) -> Tool:
        if self.type == "function":
            return Tool(name, self.description, self.parameters, bool(self.strict))
        form, notes = self.format, [self.description]
        if form and form.type == "grammar":
            notes.append(f"Its {CUSTOM_ARGUMENT} must match this {form.syntax} grammar:\n{form.definition}")
        return Tool(name, "\n\n".join(filter(None, notes)) or None, _CUSTOM_SCHEMA)


class Namespace(Body):
    type: Literal["namespace"]
    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    tools: list[Annotated[OwnTool, of_type("function", "custom", remedy=HOSTED)]] = Field(
        max_length=limits.MAX_TOOLS, fail_fast=True
    )


AnyTool = Annotated[
    OwnTool | Namespace, Discriminator("type"), UNTAGGED, of_type("function", "custom", "namespace", remedy=_NOT_HOSTED)
]


class Offer(NamedTuple):
    """A tool as the model is told of it, and as the client knows it."""

    tool: Tool
    own: OwnTool
    namespace: str | None = None


def _offers(listed: AnyTool) -> Iterator[Offer]:
    if isinstance(listed, OwnTool):
        yield Offer(listed.to_tool(listed.name), listed)
        return
    for place, own in enumerate(listed.tools):
        tool = own.to_tool(_flat_name(listed.name, own.name))
        if listed.description and not place:
            tool = replace(tool, description=f"{listed.description}\n\n{tool.description or ''}".rstrip())
        yield Offer(tool, own, listed.name)


class NamedTool(Body):
    type: Literal["function", "custom", "namespace"]
    name: str
    namespace: str | None = None


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[Annotated[NamedTool, of_type("function", "custom", "namespace", remedy=HOSTED)]] = Field(
        max_length=limits.MAX_TOOLS
    )


ToolChoice = Annotated[
    Literal["auto", "none", "required"] | Annotated[NamedTool | AllowedTools, Discriminator("type"), UNTAGGED],
    of_type("function", "custom", "allowed_tools", remedy=HOSTED),
]


class ReasoningOptions(Body):
    effort: str | None = None


class TextOptions(Body):
    format: ResponseFormat = ResponseFormat(type="text")


class ResponsesBody(LoneChat):
    input: str | Annotated[list[Item], Field(max_length=limits.MAX_MESSAGES, fail_fast=True)] = Field(default=[])
    instructions: str | None = None
    tools: list[AnyTool] = Field(default=[], max_length=limits.MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    max_output_tokens: StrictInt | None = Field(default=None, ge=1)
    include: list[str] = Field(default=[], max_length=64)
    store: bool = True
    previous_response_id: str | None = None
    metadata: dict[str, Annotated[str, Field(max_length=512)]] = Field(default={}, max_length=16)
    background: Unsupported = None
    conversation: Unsupported = None
    prompt: Unsupported = None
    messages: Annotated[None, refused("use input", [])] = None
    system: Annotated[None, refused("use instructions", "")] = None

    @model_validator(mode="after")
    def _set_common_fields(self) -> Self:
        self.max_tokens = self.max_output_tokens or self.max_tokens
        if self.text.format.type != "text":
            self.response_format = self.text.format
        return self

    @cached_property
    def offers(self) -> dict[str, Offer]:
        offers = [offer for listed in self.tools for offer in _offers(listed)]
        if len(offers) > limits.MAX_TOOLS:
            raise BodyError(f"there are more than {limits.MAX_TOOLS} tools; send fewer", param="tools")
        if len(named := {offer.tool.name: offer for offer in offers}) < len(offers):
            raise BodyError("two tools have one name, counting their namespaces; rename one", param="tools")
        return named

    def to_job(self, params: SamplingParams) -> ChatJob:
        if "message.output_text.logprobs" in self.include:
            raise BodyError("logprobs are not supported here; use /v1/chat/completions", param="include")
        messages = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else _messages(self.input)
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions})
        if not messages:
            raise BodyError("input is empty; send a text or some items", param="input")
        job = ChatJob(
            messages=messages,
            params=params,
            tools=[offer.tool for offer in self.offers.values()],
            several_calls=self.parallel_tool_calls,
            effort=self.reasoning.effort,
            template_variables=history.template_variables(self.chat_template_kwargs),
        )
        choice = self.tool_choice
        if isinstance(choice, NamedTool):
            return replace(job, tool_choice="required", forced_tool=_flat_name(choice.namespace, choice.name))
        if isinstance(choice, AllowedTools):
            names = {_flat_name(tool.namespace, tool.name) for tool in choice.tools}
            tools = [offer.tool for name, offer in self.offers.items() if {name, offer.namespace} & names]
            return replace(job, tools=tools, tool_choice=choice.mode)
        return replace(job, tool_choice=choice)
