"""Fits the KV pools into the memory beside the weights, or says why they do not fit."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from sooner.cache.pages import PAGE_TOKENS, pages_for
from sooner.cache.states import FEWEST_SLOTS
from sooner.errors import DeviceError, OptionError
from sooner.options import MAX_DRAFT_TOKENS, Options
from sooner.weights.room import GB, WORKING_BYTES

KV_SHARE = 0.5
"""Of the memory left beside the weights. The rest stays with other programs."""
GPU_KV_SHARE = 0.85
"""The rest is for long chunks and the sampler."""
MAX_PAGES = 2**20
SLOTS_PER_REQUEST = 4
"""Its own state, and snapshots at its first turn and at the ends of its prompt and of its answer."""


def check_context(max_positions: int, options: Options) -> None:
    if options.max_model_len is not None and options.max_model_len > max_positions:
        raise OptionError(f"max_model_len is {options.max_model_len:,}, beyond the model's {max_positions:,}; lower it")


class PageCost(NamedTuple):
    bytes: int
    """Of a page's tokens in every layer and drafter."""
    window_bytes: int = 0
    """The part of that in layers with a window."""
    span: int = 0
    """The most pages that one request holds in those."""
    state_bytes: int = 0
    """Of one text's state in every recurrent layer."""
    trail_bytes: int = 0
    """What those layers keep of a step's guesses."""

    def of_context(self, tokens: int) -> int:
        pages = pages_for(tokens)
        states = FEWEST_SLOTS * self.state_bytes + self.trail_bytes
        return states + pages * (self.bytes - self.window_bytes) + min(pages, self.span) * self.window_bytes


class Pools(NamedTuple):
    pages: int
    window_pages: int
    """0 if the layers with a window need none of their own."""
    max_model_len: int
    """The longest request: one that fits the pools alone."""
    bytes: int
    state_slots: int = 0

    def batch(self, options: Options) -> int:
        """For a recurrent model. Some slots stay for snapshots, and turns are taken by places in the batch."""
        return min(options.max_batch, self.state_slots * 3 // 4)


def size_pools(cost: PageCost, max_positions: int, available: int, options: Options, share: float = KV_SHARE) -> Pools:
    room = max(available - WORKING_BYTES, 0)
    wanted, needed = options.max_model_len or max_positions, options.max_model_len or 2
    if options.kv_cache_gb is None:
        budget = int(max(share * room, min(room, cost.of_context(options.max_model_len or 0))))
    elif (budget := int(options.kv_cache_gb * GB)) > room:
        raise OptionError(f"kv_cache_gb is {options.kv_cache_gb:g}, and {room / GB:.1f} GB is free; lower it")
    if cost.of_context(needed) > budget:
        remedies = ["raise kv_cache_gb" if options.kv_cache_gb else "free some memory"]
        remedies += ["lower max_model_len"] if options.max_model_len else []
        raise (OptionError if options.kv_cache_gb or options.max_model_len else DeviceError)(
            f"a context of {needed:,} tokens needs {cost.of_context(needed) / GB:.3g} GB of KV cache, "
            f"and there is {budget / GB:.3g} GB; {' or '.join(remedies)}"
        )
    useful = MAX_PAGES if options.kv_cache_gb else options.max_batch * pages_for(wanted + MAX_DRAFT_TOKENS)
    slots = _state_slots(cost, budget, wanted, options)
    budget -= (state_bytes := slots * cost.state_bytes + cost.trail_bytes)
    window_pages = _window_pages(cost, budget, wanted, options)
    page_bytes = cost.bytes - cost.window_bytes if window_pages else cost.bytes
    window_bytes = window_pages * cost.window_bytes
    pages = min((budget - window_bytes) // page_bytes if page_bytes else useful, useful, MAX_PAGES)
    return Pools(
        pages, window_pages, min(wanted, pages * PAGE_TOKENS), pages * page_bytes + window_bytes + state_bytes, slots
    )


class Demand(NamedTuple):
    """What one more drafter takes."""

    weight_bytes: int
    page_bytes: int
    state_bytes: int = 0
    guess_bytes: int = 0


def make_room(
    pools: Pools, cost: PageCost, guesses: int, available: int, options: Options, demand: Demand
) -> Pools | None:
    """For a drafter that nobody asked for. `pools` and `cost` are those without it.

    It may take up to half of the memory that `pools` leave free. If that is too little, a pool whose size was not given
    yields the rest, as long as the context and the batch stay as large. None if they cannot.
    """
    most = (available - WORKING_BYTES + pools.bytes) // 2 - demand.weight_bytes
    trail_bytes = guesses * demand.guess_bytes
    if pools.bytes + pools.pages * demand.page_bytes + pools.state_slots * demand.state_bytes + trail_bytes <= most:
        return pools
    if options.kv_cache_gb is not None:
        return None
    larger = cost._replace(
        bytes=cost.bytes + demand.page_bytes,
        state_bytes=cost.state_bytes + demand.state_bytes,
        trail_bytes=cost.trail_bytes + trail_bytes,
    )
    context = pools.max_model_len
    with suppress(OptionError):
        shared = size_pools(larger, context, WORKING_BYTES + most, replace(options, max_model_len=context), share=1.0)
        if (shared.max_model_len, shared.batch(options)) == (context, pools.batch(options)):
            return shared
    return None


def _state_slots(cost: PageCost, budget: int, context: int, options: Options) -> int:
    """They get up to half, and nothing that the context which was asked for needs."""
    if not cost.state_bytes:
        return 0
    spare = max(budget - cost.of_context(context), 0 if options.max_model_len else (budget - cost.of_context(1)) // 2)
    return min(FEWEST_SLOTS + min(spare, budget // 2) // cost.state_bytes, SLOTS_PER_REQUEST * options.max_batch + 16)


def _window_pages(cost: PageCost, budget: int, context: int, options: Options) -> int:
    """Short requests need as many of these as of the others, and long ones need the others. Each side gets its half."""
    evenly, text_bytes = budget // cost.bytes, cost.bytes - cost.window_bytes
    if not cost.window_bytes or min(evenly, pages_for(context) - 1) < cost.span:
        return 0
    asked, whole = (pages_for(tokens) * text_bytes for tokens in (options.max_model_len or 0, context))
    left = budget - max(asked, min(whole, budget // 2))
    return max(cost.span, min(evenly, (options.max_batch + 2) * cost.span, left // cost.window_bytes))
