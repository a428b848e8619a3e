"""Speculative decoding for Hugging Face language models: the same text, sooner."""

from typing import TYPE_CHECKING, Any

from sooner.drafters.base import DraftContext, Drafter, DraftHost, Outcome
from sooner.errors import FileError, ModelError, OptionError, RequestError, SoonerError
from sooner.replies import Logprob, Piece, Reply, Stats, ToolCall
from sooner.sampling.params import SamplingParams
from sooner.sampling.structure import StructuredOutputs
from sooner.system import openmp as _openmp  # noqa: F401  It must see every fork from now on.
from sooner.system.imports import without_collecting
from sooner.tree import DraftTree

if TYPE_CHECKING:
    from sooner.async_llm import AsyncLLM
    from sooner.llm import LLM
    from sooner.verifiers import Verifier

__all__ = [
    "LLM",
    "AsyncLLM",
    "DraftContext",
    "DraftHost",
    "DraftTree",
    "Drafter",
    "FileError",
    "Logprob",
    "ModelError",
    "OptionError",
    "Outcome",
    "Piece",
    "Reply",
    "RequestError",
    "SamplingParams",
    "SoonerError",
    "Stats",
    "StructuredOutputs",
    "ToolCall",
    "Verifier",
]


def __getattr__(name: str) -> Any:
    # These bring in torch, which takes seconds that `sooner --help` should not.
    if name == "LLM":
        with without_collecting():
            from sooner.llm import LLM
        return LLM
    if name == "AsyncLLM":
        with without_collecting():
            from sooner.async_llm import AsyncLLM
        return AsyncLLM
    if name == "Verifier":
        from sooner.verifiers import Verifier

        return Verifier
    raise AttributeError(f"module 'sooner' has no attribute {name!r}")
