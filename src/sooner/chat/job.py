"""A chat as every API, file and caller states it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from sooner.sampling.params import SamplingParams


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None
    strict: bool = False
    """Whether its arguments must fit `parameters` even where the model is free not to call it."""

    def to_dict(self) -> dict[str, Any]:
        """As templates take it."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


@dataclass(frozen=True, kw_only=True)
class ChatJob:
    messages: Sequence[Mapping[str, Any]]
    """In OpenAI's form. An assistant's reasoning is its `reasoning_content`, and arguments are JSON or objects."""
    params: SamplingParams = field(default_factory=SamplingParams)
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    forced_tool: str | None = None
    """The one to call, once."""
    several_calls: bool = True
    thinking: bool | None = None
    """None leaves it to `effort`, and then to the template."""
    effort: str | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    """Such as `continue_final_message`. They override all else."""
    add_special_tokens: bool = False
