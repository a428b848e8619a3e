"""The body of Anthropic's messages, and the job that it states."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, StrictInt, model_validator

from sooner.chat import limits
from sooner.chat.errors import BodyError
from sooner.chat.fields import ONLY_TEXT, UNTAGGED, Body, Unsupported, of_type
from sooner.chat.job import ChatJob, Tool
from sooner.chat.protocol import LoneChat, ResponseFormat, Stop
from sooner.sampling.params import SamplingParams
from sooner.server.apis import history

_ATTRIBUTION = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_NOT_BUILT_IN = "this server has no tools of its own, so give only a name and an input_schema, or leave it out"


def without_attribution(text: str) -> str:
    """Claude Code's line for Anthropic's accounts differs in each request, and would defeat the prefix cache."""
    return _ATTRIBUTION.sub("", text)


class TextBlock(Body):
    type: Literal["text"]
    text: str


Texts = str | Annotated[list[Annotated[TextBlock, of_type("text", remedy=ONLY_TEXT)]], Field(fail_fast=True)]


def _texts(given: Texts) -> list[str]:
    return [given] if isinstance(given, str) else [block.text for block in given]


class ThinkingBlock(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class ToolUse(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = Field(default={})


class ToolResult(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts = ""
    is_error: bool = False


Block = Annotated[
    TextBlock | ThinkingBlock | ToolUse | ToolResult,
    Discriminator("type"),
    UNTAGGED,
    of_type("text", "thinking", "redacted_thinking", "tool_use", "tool_result", remedy=ONLY_TEXT),
]


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[Block], Field(fail_fast=True)]

    @model_validator(mode="after")
    def _check_writer(self) -> Self:
        writers = {"tool_use": "assistant", "tool_result": "user"}
        for block in () if isinstance(self.content, str) else self.content:
            if writers.get(block.type, self.role) != self.role:
                raise ValueError(f"{block.type} belongs in a message of the {writers[block.type]}; move it there")
        return self

    def to_messages(self) -> Iterator[dict[str, Any]]:
        blocks = [] if isinstance(self.content, str) else self.content
        texts = (
            [self.content] if isinstance(self.content, str) else [b.text for b in blocks if isinstance(b, TextBlock)]
        )
        if self.role == "assistant":
            thoughts = [b.thinking or history.unpack(b.signature) for b in blocks if isinstance(b, ThinkingBlock)]
            calls = [history.past_call(b.id, b.name, b.input) for b in blocks if isinstance(b, ToolUse)]
            yield history.assistant_message(texts, thoughts, calls)
            return
        results = [block for block in blocks if isinstance(block, ToolResult)]
        for result in results:  # Templates have no place for the flag.
            yield history.tool_message(
                result.tool_use_id, "Error: " * result.is_error + "\n".join(_texts(result.content))
            )
        if texts or not results:
            yield {"role": self.role, "content": "\n".join(texts)}


class ClientTool(Body):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: StrictInt | None = Field(default=None, ge=0)
    display: str = "summarized"


class OutputConfig(Body):
    effort: str | None = None
    format: ResponseFormat | None = None


class MessagesBody(LoneChat):
    messages: list[Turn] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    system: Texts = ""
    tools: list[Annotated[ClientTool, of_type("custom", remedy=_NOT_BUILT_IN)]] = Field(
        default=[], max_length=limits.MAX_TOOLS
    )
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = Field(default=None, description="The earlier place of output_config.format")
    stop_sequences: list[Stop] = Field(default=[], max_length=limits.MAX_STOPS)
    speed: str | None = Field(default=None, description="Changes nothing")
    thread: dict[str, Any] | None = Field(default=None, description="Refused, upon which clients do without")
    compaction: Unsupported = None
    container: Unsupported = None
    mcp_servers: Unsupported = None

    @model_validator(mode="after")
    def _set_common_fields(self) -> Self:
        self.stop = self.stop_sequences or self.stop
        self.response_format = self.output_config.format or self.output_format or self.response_format
        if self.thinking and self.thinking.type == "enabled" and self.thinking.budget_tokens is not None:
            self.thinking_token_budget = self.thinking.budget_tokens
        return self

    def to_job(self, params: SamplingParams) -> ChatJob:
        if self.thread:  # Were it ignored, the next request would hold only its newest messages.
            remedy = "send the whole conversation without it"
            raise BodyError(f"thread is not supported; {remedy}", param="thread", code="thread_unsupported_request")
        system = "\n".join(filter(None, map(without_attribution, _texts(self.system))))
        messages = [{"role": "system", "content": system}] if system else []
        messages += [message for turn in self.messages for message in turn.to_messages()]
        is_prefilled = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        if is_prefilled and not messages[-1]["content"]:
            messages, is_prefilled = messages[:-1], False
        choice = self.tool_choice
        return ChatJob(
            messages=messages,
            params=params,
            tools=[Tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools],
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            forced_tool=choice.name if choice.type == "tool" else None,
            several_calls=not choice.disable_parallel_tool_use,
            thinking=self.thinking.type != "disabled" if self.thinking else None,
            effort=self.output_config.effort,
            template_variables=history.template_variables(self.chat_template_kwargs, continues=is_prefilled),
        )
