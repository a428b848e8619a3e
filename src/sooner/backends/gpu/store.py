"""KV pages on the device."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakMethod

import torch

from sooner.backends.base import KvSpec, KvStore
from sooner.backends.gpu.launch import running_on
from sooner.backends.gpu.slots import copy_slots
from sooner.backends.gpu.states import GpuStateStore
from sooner.backends.memory import upload
from sooner.cache.pages import PAGE_TOKENS


class _Kind(NamedTuple):
    """Caches of one kind lie in one tensor, so that one launch moves them all."""

    is_windowed: bool
    width: int


class GpuKvStore(KvStore):
    states: GpuStateStore | None
    layers: list[torch.Tensor]
    """For each cache: (slots, each head's key and then each head's value)"""
    page_counts: Sequence[int] = (0,)
    """Of the caches without a window, and of those with one, if there are any."""

    def __init__(self, caches: Sequence[KvSpec], device: torch.device, states: GpuStateStore | None = None) -> None:
        self.caches, self.states = caches, states
        self.spec = caches[0]
        """All caches have its type."""
        self.device = device
        self._kinds = [_Kind(cache.window > 0, 2 * cache.kv_heads * cache.head_dim) for cache in caches]
        self._stacks: dict[_Kind, torch.Tensor] = {}
        column_bytes = PAGE_TOKENS * self.spec.dtype.itemsize
        self.page_bytes = column_bytes * sum(kind.width for kind in self._kinds)
        self.window_page_bytes = column_bytes * sum(kind.width for kind in self._kinds if kind.is_windowed)
        self._listeners: list[WeakMethod[Any]] = []

    def on_allocation(self, method: Callable[[], None]) -> None:
        self._listeners.append(WeakMethod(method))

    def allocate(self, pages: int, window_pages: int = 0) -> None:
        with running_on(self.device):
            self.page_counts = (pages, window_pages or pages) if self.window_page_bytes else (pages,)
            for kind, layers in Counter(self._kinds).items():
                shape = (layers, self.page_counts[kind.is_windowed] * PAGE_TOKENS, kind.width)
                self._stacks[kind] = torch.zeros(shape, dtype=self.spec.dtype, device=self.device)
            unclaimed = {kind: iter(stack) for kind, stack in self._stacks.items()}
            self.layers = [next(unclaimed[kind]) for kind in self._kinds]
            for windowed in (False, True):
                self.move([0], [0], windowed=windowed)  # Compiles the kernel.
            for listener in self._listeners:
                if method := listener():
                    method()

    def move(self, sources: Sequence[int], targets: Sequence[int], *, windowed: bool = False) -> None:
        """In two launches for each kind, since one pair's target may be another's source."""
        with running_on(self.device):
            slots = upload([sources, targets], self.device)
            for kind, stack in self._stacks.items():
                if kind.is_windowed == windowed:
                    moving = stack.new_empty((len(stack), len(sources), kind.width))
                    copy_slots(stack, moving, slots[0], gathers=True).run()
                    copy_slots(moving, stack, slots[1], gathers=False).run()

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
