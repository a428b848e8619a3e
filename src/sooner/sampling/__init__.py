"""Request options, noise and drawing tokens."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sooner.sampling.processors import (
        GreedyProcessor,
        LogitsProcessor,
        MultinomialProcessor,
        NucleusProcessor,
        TopKNucleusProcessor,
        TopKProcessor,
    )

__all__ = [
    "GreedyProcessor",
    "LogitsProcessor",
    "MultinomialProcessor",
    "NucleusProcessor",
    "TopKNucleusProcessor",
    "TopKProcessor",
]


def __getattr__(name: str) -> Any:
    # The processors bring in torch, which the options alone do not need.
    if name in __all__:
        from sooner.sampling import processors

        return getattr(processors, name)
    raise AttributeError(f"module 'sooner.sampling' has no attribute {name!r}")
