"""Other libraries' interfaces over Sooner's engine: romsto/Speculative-Decoding, transformers and ArcticInference."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sooner.compat.custom_generate import Speculative
    from sooner.compat.ngram_storage import INgramStorage, NGramStorage, OneLevelNGramStorage
    from sooner.compat.romsto import autoregressive_generate, ngram_assisted_speculative_generate, speculative_generate

__all__ = [
    "INgramStorage",
    "NGramStorage",
    "OneLevelNGramStorage",
    "Speculative",
    "autoregressive_generate",
    "ngram_assisted_speculative_generate",
    "speculative_generate",
]


def __getattr__(name: str) -> Any:
    # These bring in torch, which `sooner.compat.arctic` does without.
    if name not in __all__:
        raise AttributeError(f"module 'sooner.compat' has no attribute {name!r}")
    module = "romsto" if name.endswith("_generate") else "ngram_storage" if "Storage" in name else "custom_generate"
    return getattr(importlib.import_module(f"sooner.compat.{module}"), name)
