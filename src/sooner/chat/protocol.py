"""The bodies of requests. Ranges are checked by `SamplingParams`.

Long lists fail fast: an error for each of their items would hold up the event loop.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    StrictInt,
    StringConstraints,
    model_validator,
)

from sooner.chat import job, limits
from sooner.chat.conversation import Content, Conversation, TemplateVariables, Tool
from sooner.chat.errors import BodyError
from sooner.chat.fields import Body, Unsupported, refused
from sooner.sampling.params import SamplingParams

Stop = Annotated[str, StringConstraints(max_length=limits.MAX_STOP_CHARACTERS)]
Ids = Annotated[list[StrictInt], Field(fail_fast=True)]

_USE_CHAT, _USE_VARIABLES = "use /v1/chat/completions", "put it in chat_template_kwargs"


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
    stop: Stop | Annotated[list[Stop], Field(max_length=limits.MAX_STOPS)] = Field(default=[])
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
    """For a chat protocol that lacks these fields of OpenAI's, or has its own names for them."""

    chat_template_kwargs: TemplateVariables = Field(default={})
    add_generation_prompt: Annotated[None, refused(_USE_VARIABLES, True)] = None
    continue_final_message: Annotated[None, refused(_USE_VARIABLES, False)] = None
    documents: Annotated[None, refused(_USE_VARIABLES, [])] = None
    enable_thinking: Annotated[None, refused(_USE_VARIABLES)] = None
    reasoning_effort: Annotated[None, refused(_USE_VARIABLES)] = None
    add_special_tokens: Annotated[None, refused(_USE_CHAT, False)] = None
    include_reasoning: Annotated[None, refused(_USE_CHAT, True)] = None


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
