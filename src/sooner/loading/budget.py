"""Fits the weights and the KV pool into memory, or says why they do not fit."""

from dataclasses import dataclass

from sooner.cache.pages import PAGE_TOKENS, pages_for
from sooner.errors import ModelError, OptionError
from sooner.options import MAX_DRAFT_TOKENS, Options

GB = 10**9
WORKING_BYTES = 300 * 10**6
"""For activations, logits and drafters' tables."""
KV_SHARE = 0.5
"""Of the memory left beside the weights. The rest stays with other programs."""
GPU_KV_SHARE = 0.85
"""The rest is for long chunks and the sampler."""
MAX_PAGES = 2**20


@dataclass(frozen=True)
class Allotment:
    """An equal part of a machine's memory, for one of several replicas that load at the same time."""

    replicas: int
    free: int
    """Before any of them started."""

    def left_beside(self, name: str, weight_bytes: int, options: Options) -> int:
        """What one replica has beside its weights."""
        if (needed := self.replicas * (weight_bytes + WORKING_BYTES)) > self.free:
            raise ModelError(
                f"{self.replicas} replicas of {name} need {needed / GB:.1f} GB of memory, "
                f"and {self.free / GB:.1f} GB is free; lower --replicas, or use {_smaller(options)}"
            )
        return self.free // self.replicas - weight_bytes


def check_weights_fit(name: str, weight_bytes: int, available: int, options: Options) -> None:
    if weight_bytes + WORKING_BYTES > available:
        raise ModelError(
            f"{name} needs {(weight_bytes + WORKING_BYTES) / GB:.1f} GB of memory, "
            f"and {available / GB:.1f} GB is free; free some, or use {_smaller(options)}"
        )


def _smaller(options: Options) -> str:
    return {"int4": "", "int8": "weights=int4 or "}.get(options.weights, "weights=int8 or ") + "a smaller model"


def check_context(max_positions: int, options: Options) -> None:
    if options.max_model_len is not None and options.max_model_len > max_positions:
        raise OptionError(f"max_model_len is {options.max_model_len:,}, beyond the model's {max_positions:,}; lower it")


def size_pool(
    page_bytes: int, max_positions: int, available: int, options: Options, share: float = KV_SHARE
) -> tuple[int, int]:
    """The number of pages, and the longest request: one that fits the pool alone."""
    room = max(available - WORKING_BYTES, 0)
    wanted = options.max_model_len or max_positions
    if options.kv_cache_gb is None:
        budget = max(share * room, min(room, pages_for(options.max_model_len or 0) * page_bytes))
    elif (budget := options.kv_cache_gb * GB) > room:
        raise OptionError(f"kv_cache_gb is {options.kv_cache_gb:g}, and {room / GB:.1f} GB is free; lower it")
    useful = MAX_PAGES if options.kv_cache_gb else options.max_batch * pages_for(wanted + MAX_DRAFT_TOKENS)
    pages = min(int(budget // page_bytes), useful, MAX_PAGES)
    needed = options.max_model_len or 2
    if pages * PAGE_TOKENS < needed:
        remedies = ["raise kv_cache_gb" if options.kv_cache_gb else "free some memory"]
        remedies += ["lower max_model_len"] if options.max_model_len else []
        raise OptionError(
            f"a context of {needed:,} tokens needs {pages_for(needed) * page_bytes / GB:.3g} GB of KV cache, "
            f"and there is {budget / GB:.3g} GB; {' or '.join(remedies)}"
        )
    return pages, min(wanted, pages * PAGE_TOKENS)
