"""KV pages on the device."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakMethod

import torch

from sooner.backends.base import KvSpec, KvStore
from sooner.backends.gpu.launch import running_on
from sooner.backends.gpu.rows import copy_slots
from sooner.backends.memory import upload
from sooner.cache.pages import PAGE_TOKENS


class GpuKvStore(KvStore):
    layers: torch.Tensor
    """(layers, slots, each head's key and then each head's value)"""

    def __init__(self, caches: Sequence[KvSpec], device: torch.device) -> None:
        """All caches have one shape, and those with a window keep every page."""
        self.caches = caches
        self.spec = spec = caches[0]
        self.device = device
        self.pages = 0
        self._width = 2 * spec.kv_heads * spec.head_dim
        self.page_bytes = PAGE_TOKENS * len(caches) * self._width * spec.dtype.itemsize
        self._listeners: list[WeakMethod[Any]] = []

    def on_allocation(self, method: Callable[[], None]) -> None:
        self._listeners.append(WeakMethod(method))

    def allocate(self, pages: int, window_pages: int = 0) -> None:
        with running_on(self.device):
            shape = (len(self.caches), pages * PAGE_TOKENS, self._width)
            self.layers, self.pages = torch.zeros(shape, dtype=self.spec.dtype, device=self.device), pages
            self.move([0], [0])  # Compiles the kernel.
            for listener in self._listeners:
                if method := listener():
                    method()

    def move(self, sources: Sequence[int], targets: Sequence[int], *, windowed: bool = False) -> None:
        """In two launches, since one pair's target may be another's source."""
        with running_on(self.device):
            slots = upload([sources, targets], self.device)
            moving = self.layers.new_empty((len(self.caches), len(sources), self._width))
            copy_slots(self.layers, moving, slots[0], gathers=True).run()
            copy_slots(moving, self.layers, slots[1], gathers=False).run()

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
