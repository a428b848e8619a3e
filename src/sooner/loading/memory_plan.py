"""Divides the memory beside the weights between a model and its drafters, and says what the drafters cost."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from sooner.cache.windows import window_span
from sooner.drafters.base import Drafter
from sooner.errors import DeviceError, OptionError
from sooner.loading import budget
from sooner.loading.models import Loaded
from sooner.models.base import Model
from sooner.models.devices import CPU
from sooner.models.footprint import chunk_bytes
from sooner.options import CPU_CHUNK_SIZE, GPU_CHUNK_SIZE, Options
from sooner.weights.room import GB

logger = logging.getLogger("sooner")


class MemoryPlan:
    def __init__(self, loaded: Loaded, slots: int, options: Options, engines: int, device: torch.device) -> None:
        """`slots` is the most guesses for one text in a step."""
        self._model, self._options, self._engines = loaded.models[0], options, engines
        self._share = (budget.KV_SHARE if device == CPU else budget.GPU_KV_SHARE) / engines
        self.chunk_size = options.chunk_size or (CPU_CHUNK_SIZE if device == CPU else GPU_CHUNK_SIZE)
        self.ahead, self.most_guesses = max(self.chunk_size, slots + 1), 2 * max(slots, options.max_batch)
        self._available = loaded.free_memory - chunk_bytes(device, options, self._model.vocab_size)
        self._drafter_bytes, self._own_page_bytes = loaded.drafter_bytes, loaded.bare_page_bytes

    def size_pools(self, drafters: Sequence[Drafter], costly: Sequence[str]) -> budget.Pools:
        """`costly` names those of the drafters that take memory."""
        cost, options = self._cost(drafters), self._options
        bare = self._cost(drafters, is_bare=True)
        without = self._context(bare, self._available + self._drafter_bytes, options) if costly else 0
        culprit = f"the drafter{'s' * (len(costly) > 1)} {' and '.join(costly)}"
        try:
            pools = budget.size_pools(cost, self._model.max_positions, self._available, options, self._share)
        except (OptionError, DeviceError) as error:
            if not without:
                raise
            raise type(error)(f"{error}, or go without {culprit}") from None
        if pools.max_model_len < without and self._engines == 1:  # Engines that are compared each have a part only.
            logger.warning(
                "with %s, the context is %s tokens instead of %s; %s",
                *(culprit, f"{pools.max_model_len:,}", f"{without:,}", self._remedy(cost, without)),
            )
        self._sized = pools, cost
        return pools

    def make_room(self, demand: budget.Demand) -> budget.Pools | None:
        """For one more drafter, after `size_pools`."""
        return budget.make_room(*self._sized, self.most_guesses, self._available, self._options, demand)

    def _cost(self, drafters: Sequence[Drafter], *, is_bare: bool = False) -> budget.PageCost:
        """If `is_bare`, the model checks their guesses, but they take nothing themselves."""
        model = self._model
        users: list[Model | Drafter] = [model] if is_bare else [model, *drafters]
        return budget.PageCost(
            bytes=self._own_page_bytes if is_bare else sum(user.page_bytes for user in users),
            window_bytes=0 if model.state_bytes else model.window_page_bytes,
            span=window_span(model.window, self.ahead),
            state_bytes=sum(user.state_bytes for user in users),
            trail_bytes=self.most_guesses * sum(user.guess_bytes for user in users) if drafters else 0,
        )

    def _context(self, cost: budget.PageCost, available: int, options: Options) -> int:
        """0 if the options cannot be met."""
        try:
            return budget.size_pools(cost, self._model.max_positions, available, options, self._share).max_model_len
        except (OptionError, DeviceError):
            return 0

    def _remedy(self, cost: budget.PageCost, context: int) -> str:
        """The first change of options that is seen to work."""
        size = math.ceil(1000 * cost.of_context(context) / GB) / 1000
        changes = {
            f"max_model_len to {context}": replace(self._options, max_model_len=context),
            f"kv_cache_gb to {size:g} and max_model_len to {context}": replace(
                self._options, kv_cache_gb=size, max_model_len=context
            ),
        }
        for change, options in changes.items():
            if self._context(cost, self._available, options) >= context:
                return f"to keep the longer one, set {change}"
        return "to keep the longer one, free some memory, or choose a drafter without weights, such as draft=suffix"
