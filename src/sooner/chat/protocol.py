"""The bodies of requests. Ranges are checked by `SamplingParams`.

Long lists fail fast: an error for each of their items would hold up the event loop.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    StringConstraints,
    ValidationError,
    WrapValidator,
    model_validator,
)
from pydantic_core import InitErrorDetails, PydanticCustomError

from sooner.chat import job, limits
from sooner.chat.errors import BodyError
from sooner.sampling.params import SamplingParams

Stop = Annotated[str, StringConstraints(max_length=limits.MAX_STOP_CHARACTERS)]
Ids = Annotated[list[StrictInt], Field(fail_fast=True)]


ONLY_TEXT = "this server reads only text, calls and their results, so leave it out"
HOSTED = "this server runs no tools of its own, so leave it out"
_USE_CHAT, _USE_VARIABLES = "use /v1/chat/completions", "put it in chat_template_kwargs"


def of_type(*kinds: str, remedy: str) -> BeforeValidator:
    """Refuses by name an object of any other `type`. One that has none is of the first."""

    def check(given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if (kind := given.get("type") or kinds[0]) not in kinds:
            context = {"kind": ascii(kind)[:64], "remedy": remedy}
            raise PydanticCustomError("unsupported", "the type {kind} is not supported; {remedy}", context)
        return given | {"type": kind}

    return BeforeValidator(check)


def _without_tags(given: Any, validate: Callable[[Any], Any]) -> Any:
    try:
        return validate(given)
    except ValidationError as error:
        problems = [
            InitErrorDetails(type=PydanticCustomError(one["type"], one["msg"]), loc=one["loc"][1:], input=None)
            for one in error.errors()
        ]
        raise ValidationError.from_exception_data(error.title, problems) from None


UNTAGGED = WrapValidator(_without_tags)
"""It follows a `Discriminator`, whose errors have the object's type in their path, where it passes for a field."""


def refused(remedy: str, *harmless: Any) -> BeforeValidator:
    """For a field that would change the answer, and so must not be ignored."""

    def check(given: Any) -> None:
        if given not in harmless:
            raise PydanticCustomError("unsupported", f"this option is not supported here; {remedy}")

    return BeforeValidator(check)


def _check_variables(given: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(given.get("tools"), list | None):
        raise PydanticCustomError("list_type", "its tools must be a list; better, send them as the body's tools")
    return given


Unsupported = Annotated[None, refused("leave it out", False, "", [], {})]
TemplateVariables = Annotated[dict[str, Any], AfterValidator(_check_variables)]


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        """Clients send null for what they leave to the server."""
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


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


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: list[Tool] = Field(max_length=limits.MAX_TOOLS)


class ToolSubset(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class JsonSchema(Body):
    definition: dict[str, Any] = Field(default={"type": "object"}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    definition: dict[str, Any] | None = Field(default=None, alias="schema", description="llama.cpp's place for it")


class Prediction(Body):
    type: Literal["content"] = "content"
    content: Content


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Sampling(Body):
    """The fields that pass to `SamplingParams` as they are."""

    n: StrictInt = Field(default=1, ge=1, le=limits.MAX_CHOICES)
    temperature: float | None = None
    top_k: StrictInt | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, Any] | None = Field(default=None, max_length=2**18)
    seed: StrictInt | None = None
    min_tokens: StrictInt | None = None
    thinking_token_budget: StrictInt | None = None
    stop_token_ids: Ids | None = Field(default=None, max_length=1024)
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: StrictInt | None = None
    speculate: bool | None = None


class Generation(Sampling):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: StrictInt | None = None
    max_completion_tokens: StrictInt | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=limits.MAX_STOPS)] = []
    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = None
    prediction: Prediction | None = None
    cache_salt: str | None = Field(default=None, max_length=1024)
    return_token_ids: bool = False
    return_guesses: bool = Field(default=False, description="Add each token's text and the drafter that guessed it")
    return_progress: bool = Field(default=False, description="In a stream, tell how much of the prompt is read")

    def logprob_options(self) -> dict[str, int | None]:
        """For `SamplingParams`."""
        return {}


class LoneGeneration(Generation):
    """For a protocol that has a place for one reply, and none for each token's details."""

    n: Literal[1] = 1
    logprobs: Annotated[None, refused(_USE_CHAT, False)] = None
    top_logprobs: Annotated[None, refused(_USE_CHAT, 0)] = None
    prompt_logprobs: Unsupported = None
    return_guesses: Literal[False] = False


class LoneChat(LoneGeneration):
    """For one that has its own words for what shapes a prompt, or none."""

    chat_template_kwargs: TemplateVariables = Field(default={})
    add_generation_prompt: Annotated[None, refused(_USE_VARIABLES, True)] = None
    continue_final_message: Annotated[None, refused(_USE_VARIABLES, False)] = None
    documents: Annotated[None, refused(_USE_VARIABLES, [])] = None
    enable_thinking: Annotated[None, refused(_USE_VARIABLES)] = None
    reasoning_effort: Annotated[None, refused(_USE_VARIABLES)] = None
    add_special_tokens: Annotated[None, refused(_USE_CHAT, False)] = None
    include_reasoning: Annotated[None, refused(_USE_CHAT, True)] = None


class Conversation(Body):
    messages: list[Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    tools: list[_ListedTool] = Field(default=[], max_length=limits.MAX_TOOLS)
    chat_template_kwargs: TemplateVariables = {}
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


class ChatRequest(Conversation, Generation):
    tool_choice: Literal["none", "auto", "required"] | Tool | ToolSubset = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: StrictInt = 0
    include_reasoning: bool = True

    @model_validator(mode="after")
    def _keep_allowed_tools(self) -> Self:
        """The model is told only of the tools that it may call."""
        if isinstance(self.tool_choice, ToolSubset):
            allowed = self.tool_choice.allowed_tools
            names = {tool.function.name for tool in allowed.tools}
            self.tools = [tool for tool in self.tools if tool.function.name in names]
            self.tool_choice = allowed.mode
        return self

    def logprob_options(self) -> dict[str, int | None]:
        if self.top_logprobs and not self.logprobs:
            raise BodyError("top_logprobs needs logprobs; set that to true", param="top_logprobs")
        return {"logprobs": self.top_logprobs if self.logprobs else None} if "logprobs" in self.model_fields_set else {}

    def to_job(self, params: SamplingParams) -> job.ChatJob:
        choice, chat = self.tool_choice, replace(super().to_job(params), several_calls=self.parallel_tool_calls)
        if isinstance(choice, Tool):
            return replace(chat, tool_choice="required", forced_tool=choice.function.name)
        assert isinstance(choice, str)
        return replace(chat, tool_choice=choice)


_SEVERAL = Field(max_length=limits.MAX_CHOICES, fail_fast=True)


class CompletionRequest(Generation):
    prompt: str | Ids | Annotated[list[str], _SEVERAL] | Annotated[list[Ids], _SEVERAL]
    echo: bool = False
    logprobs: StrictInt | None = None
    add_special_tokens: bool = True

    def logprob_options(self) -> dict[str, int | None]:
        if self.logprobs is None:
            return {}
        return dict.fromkeys(("logprobs", "prompt_logprobs") if self.echo else ("logprobs",), self.logprobs)

    @property
    def prompts(self) -> Sequence[Any]:
        is_list = not isinstance(self.prompt, str) and self.prompt and not isinstance(self.prompt[0], int)
        return self.prompt if is_list else [self.prompt]


class TokenizeText(Body):
    model: str | None = None
    prompt: str | None = None
    content: str | None = Field(default=None, description="llama.cpp's name for the prompt")
    messages: list[Any] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: Ids = Field(max_length=2**21)
