"""An engine around a caller's loaded model, for interfaces that deal in token ids."""

from typing import Any

import torch

from sooner.llm import LLM
from sooner.options import ALL_SETTINGS
from sooner.text.tokenizer import Tokenizer


def embed_engine(model: Any, **options: Any) -> LLM:
    """The caller has settled how to sample, and `generate` has made processors of the model's settings already."""
    usual = {"tokenizer": Tokenizer.blank(), "ignore_settings": ALL_SETTINGS, "max_batch": 1, "progress": False}
    return LLM(model, **usual | options)


def seed_from_torch() -> int:
    """These interfaces have no seed of their own: their callers expect `torch.manual_seed` to repeat a text."""
    return int(torch.randint(2**62, ()))
