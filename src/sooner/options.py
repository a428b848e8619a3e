"""The engine's options: the keywords of `LLM`, and the flags of the command line."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from sooner.checks import check_choice, check_integer, check_number, check_seed
from sooner.errors import OptionError, suggest

QUANTISED = ("int16", "int8", "int4")
WEIGHTS = ("auto", "float32", *QUANTISED)
KV_CACHE_DTYPES = ("auto", "int8")
ALL_SETTINGS = "all"
MAX_DRAFT_TOKENS = 512
MAX_THREADS = 1024
MAX_RANKS = 128
CPU_CHUNK_SIZE, GPU_CHUNK_SIZE = 224, 2048
GPU_GRAPH_ROWS = 512
KV_STORE_GB = 20


@dataclass(frozen=True, kw_only=True)
class Options:
    """docs/reference.md describes each. None lets the engine choose."""

    draft: Any = "auto"
    max_draft_tokens: int | None = None
    draft_tokens: int | None = None
    draft_store: str | os.PathLike[str] | None = None
    verifier: Any = "match"
    tokenizer: Any = None
    chat_template: str | os.PathLike[str] | None = None
    ignore_settings: str | Sequence[str] = ()
    weights: str = "auto"
    lora: str | os.PathLike[str] | None = None
    seed: int | None = None
    device: str = "auto"
    backend: str = "auto"
    threads: int | None = None
    tensor_parallel: int = 1
    max_model_len: int | None = None
    max_batch: int = 64
    chunk_size: int | None = None
    kv_cache_gb: float | None = None
    kv_cache_dtype: str = "auto"
    kv_store: str | os.PathLike[str] | None = None
    kv_store_gb: float | None = None
    progress: bool = True

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        known = [field.name for field in fields(cls)]
        for name in keywords:
            if name not in known:
                raise OptionError(f"unknown option {name!r}; {suggest(name, known)}")
        return cls(**keywords)

    @property
    def may_use_gpu(self) -> bool:
        return "cpu" not in (self.device, self.backend)

    def __post_init__(self) -> None:
        check_choice("weights", self.weights, WEIGHTS)
        check_choice("kv_cache_dtype", self.kv_cache_dtype, KV_CACHE_DTYPES)
        check_choice("backend", self.backend, ("auto", "cpu", "triton", "reference", "transformers"))
        check_integer("max_batch", self.max_batch, 1, 4096)
        check_integer("tensor_parallel", self.tensor_parallel, 1, MAX_RANKS)
        for name, low, high in (
            ("max_draft_tokens", 0, MAX_DRAFT_TOKENS),
            ("draft_tokens", 0, MAX_DRAFT_TOKENS),
            ("chunk_size", 1, 8192),
            ("threads", 1, MAX_THREADS),
            ("max_model_len", 2, None),
        ):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), low, high)
        if self.seed is not None:
            check_seed(self.seed)
        if self.kv_cache_gb is not None:
            check_number("kv_cache_gb", self.kv_cache_gb, 0, above=True)
        if not isinstance(self.chat_template, str | os.PathLike | None):
            raise OptionError(f"chat_template must be a file or Jinja text, not {self.chat_template!r}")
        names = [self.ignore_settings] if isinstance(self.ignore_settings, str) else self.ignore_settings
        if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
            raise OptionError(f"ignore_settings must be names in generation_config.json, not {names!r}")
        object.__setattr__(self, "ignore_settings", tuple(names))
        if not isinstance(self.lora, str | os.PathLike | None) or self.lora == "":
            raise OptionError(f"lora must be one adapter's folder or Hub name, not {self.lora!r}")
        if not isinstance(self.draft_store, str | os.PathLike | None):
            raise OptionError(f"draft_store must be a folder, not {self.draft_store!r}")
        if not isinstance(self.kv_store, str | os.PathLike | None) or self.kv_store == "":
            raise OptionError(f"kv_store must be a folder, not {self.kv_store!r}")
        if self.kv_store_gb is not None:
            check_number("kv_store_gb", self.kv_store_gb, 0, above=True)
            if self.kv_store is None:
                raise OptionError("kv_store_gb limits the KV store, which is off; give kv_store a folder, or drop it")
