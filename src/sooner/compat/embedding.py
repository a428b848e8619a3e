"""An engine around a caller's loaded model, for interfaces that deal in token ids."""

from typing import Any

import torch

from sooner.llm import LLM
from sooner.text.tokenizer import Tokenizer


def embed_engine(model: Any, **options: Any) -> LLM:
    return LLM(model, **{"tokenizer": Tokenizer.blank(), "max_batch": 1, "progress": False} | options)


def seed_from_torch() -> int:
    """These interfaces have no seed of their own: their callers expect `torch.manual_seed` to repeat a text."""
    return int(torch.randint(2**62, ()))
