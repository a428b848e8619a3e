"""The messages and tools of a chat request, in OpenAI's shapes."""

from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    AliasChoices,
    Field,
)
from pydantic_core import PydanticCustomError

from sooner.chat import job, limits
from sooner.chat.fields import ONLY_TEXT, Body, of_type
from sooner.sampling.params import SamplingParams


def _check_variables(given: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(given.get("tools"), list | None):
        raise PydanticCustomError("list_type", "its tools must be a list; better, send them as the body's tools")
    return given


TemplateVariables = Annotated[dict[str, Any], AfterValidator(_check_variables)]


class TextPart(Body):
    type: Literal["text", "input_text", "output_text", "refusal"] = "text"
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


_Part = Annotated[TextPart, of_type("text", "input_text", "output_text", "refusal", remedy=ONLY_TEXT)]
Content = str | Annotated[list[_Part], Field(fail_fast=True)]


def text_of(content: Content, separator: str = "\n") -> str:
    return content if isinstance(content, str) else separator.join(part.text for part in content)


class CalledFunction(Body):
    name: str
    arguments: str | dict[str, Any] = "{}"


class PastCall(Body):
    id: str | None = None
    function: CalledFunction


class Message(Body):
    role: str
    content: Content = ""
    refusal: str = ""
    tool_calls: list[PastCall] = Field(default=[], fail_fast=True)

    def to_dict(self) -> dict[str, Any]:
        plain = {**(self.model_extra or {}), "role": self.role, "content": text_of(self.content) or self.refusal}
        return plain | {"tool_calls": [call.model_dump() for call in self.tool_calls]} if self.tool_calls else plain


class Function(Body):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function

    def to_tool(self) -> job.Tool:
        function = self.function
        return job.Tool(function.name, function.description, function.parameters, bool(function.strict))


_ListedTool = Annotated[Tool, of_type("function", remedy="give a function; /v1/responses also takes custom tools")]


class Conversation(Body):
    messages: list[Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    tools: list[_ListedTool] = Field(default=[], max_length=limits.MAX_TOOLS)
    chat_template_kwargs: TemplateVariables = Field(default={})
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    reasoning_effort: str | None = None
    documents: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    enable_thinking: bool | None = None

    def to_job(self, params: SamplingParams) -> job.ChatJob:
        variables = self.model_dump(include={"add_generation_prompt", "continue_final_message"})
        variables |= {} if self.documents is None else {"documents": self.documents}
        return job.ChatJob(
            messages=[message.to_dict() for message in self.messages],
            params=params,
            tools=[tool.to_tool() for tool in self.tools],
            thinking=self.enable_thinking,
            effort=self.reasoning_effort,
            template_variables=variables | self.chat_template_kwargs,
            add_special_tokens=self.add_special_tokens,
        )
