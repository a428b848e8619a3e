"""The options of one call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from sooner.errors import OptionError, suggest
from sooner.options import Options
from sooner.sampling.params import SamplingParams
from sooner.text.tokenizer import Tokenizer

Params = SamplingParams | Sequence[SamplingParams] | None
Tools = Sequence[Mapping[str, Any]] | None
ToolChoice = str | Mapping[str, Any]

_SAMPLING = [one.name for one in fields(SamplingParams)]
_OF_CHATS = ["tools", "tool_choice", "enable_thinking", "chat_template_kwargs"]
_TEMPLATE_SWITCHES = ("add_generation_prompt", "continue_final_message", "reasoning_effort", "documents")
_SCHEMA_NAMES = ("response_format", "format", "schema", "response_model", "guided_json")
"""In other libraries."""


@dataclass(frozen=True)
class Sampling:
    """A call's sampling options, in the three forms that it may give them."""

    params: Params = None
    sampling_params: Params = None
    """vLLM's name for `params`."""
    keywords: Mapping[str, Any] = field(default_factory=dict)

    def spread(self, count: int, defaults: SamplingParams, tokenizer: Tokenizer) -> list[SamplingParams]:
        """For each prompt: the keywords, over the given parameters or else the model's defaults."""
        if self.params is not None and self.sampling_params is not None:
            raise OptionError("params and sampling_params are the same argument; give one of them")
        for name in self.keywords:
            if name not in _SAMPLING:
                raise OptionError(f"unknown option {name!r}; {_remedy(name, tokenizer)}")
        params = self.sampling_params if self.params is None else self.params
        if isinstance(params, SamplingParams | None):
            return [self._over(params or defaults)] * count
        if not isinstance(params, Sequence) or not all(isinstance(item, SamplingParams) for item in params):
            raise OptionError(f"params must be SamplingParams or a list of them, not a {type(params).__name__}")
        if len(params) != count:
            raise OptionError(f"there are {len(params)} SamplingParams for {count} prompts; give one, or one for each")
        return [self._over(one) for one in params]

    def _over(self, params: SamplingParams) -> SamplingParams:
        return replace(params, **self.keywords) if self.keywords else params


@dataclass(frozen=True)
class Shaping:
    """What shapes a chat's prompt, under the names that the server takes."""

    tools: Tools = None
    tool_choice: ToolChoice = "auto"
    enable_thinking: bool | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(variables := self.chat_template_kwargs, Mapping | None):
            raise OptionError(f"chat_template_kwargs must be a dict of variables, not a {type(variables).__name__}")

    @property
    def needs_prompter(self) -> bool:
        """Whether the chat template alone cannot honour it."""
        return bool(self.tools) or self.tool_choice != "auto" or self.enable_thinking is not None


def _remedy(name: str, tokenizer: Tokenizer) -> str:
    """No keyword is passed on to the template, which would ignore a misspelt one."""
    if name in _OF_CHATS:
        return "it is for conversations, so use chat"
    if name == "stream":
        return "the method stream gives an answer piece by piece"
    if name in _SCHEMA_NAMES:
        return "give a Pydantic class, or {'json': schema}, as structured_outputs"
    if any(name == one.name for one in fields(Options)):
        return "it is set when the model is loaded, so give it beside the model's name"
    if name in _TEMPLATE_SWITCHES or ("_" in name and tokenizer.template_mentions(f" {name} ")):
        return f"give a variable of the chat template as chat_template_kwargs={{{name!r}: ...}}"
    return suggest(name, [*_SAMPLING, "sampling_params", *_OF_CHATS])
