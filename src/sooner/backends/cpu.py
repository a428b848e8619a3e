"""The native CPU back end. A forward pass is recorded once and replayed in one call."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from sooner import _kernels
from sooner.backends.base import (
    Backend,
    ForwardPass,
    KvSpec,
    KvStore,
    MatrixSpec,
    Ops,
    StateShape,
)
from sooner.backends.blocks import Rows
from sooner.backends.cpu_matrices import FORMATS, Packer
from sooner.backends.cpu_recorder import Recorder
from sooner.backends.cpu_replay import Replay
from sooner.backends.cpu_states import CpuStateStore
from sooner.backends.memory import map_zeros
from sooner.backends.variants import choose_variant


class CpuBackend(Backend):
    batch_invariant = True

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.variant = choose_variant()
        self.description = f"cpu ({self.variant.name})"
        self._packer = Packer(self.variant, threads)

    def load_matrix(self, spec: MatrixSpec, parts: Iterable[Rows], bias: torch.Tensor | None) -> _kernels.Matrix:
        return self._packer.load(spec, parts, bias)

    def kv_store(self, caches: Sequence[KvSpec], states: Sequence[StateShape] = ()) -> KvStore:
        return _CpuKvStore(caches, CpuStateStore(states, self.variant, self.threads) if states else None, self.threads)

    def compile(self, forward: Callable[[Ops[Any]], Sequence[Any]], store: KvStore) -> ForwardPass:
        assert isinstance(store, _CpuKvStore)
        program = _kernels.Program(self.variant, store.native, store.states.native if store.states else None)
        recorder = Recorder(program, store.caches)
        results = forward(recorder)
        return Replay(program, recorder.inputs, results, recorder.exchanges, self.threads)


class _CpuKvStore(KvStore):
    states: CpuStateStore | None

    def __init__(self, caches: Sequence[KvSpec], states: CpuStateStore | None, threads: int) -> None:
        self.caches, self.states = caches, states
        layers = [(FORMATS[cache.dtype], cache.kv_heads, cache.head_dim, cache.window > 0) for cache in caches]
        self.native = _kernels.KvStore(layers)
        self.window_page_bytes = self.native.page_bytes(True)
        self.page_bytes = self.native.page_bytes(False) + self.window_page_bytes
        self.memory, self._threads = {}, threads

    def allocate(self, pages: int, window_pages: int = 0) -> None:
        for windowed, count in ((False, pages), (True, window_pages or pages)):
            if size := self.native.page_bytes(windowed):
                self.native.attach(memory := map_zeros(count * size), windowed)
                self.memory[windowed] = memory.reshape(count, size)

    def move(self, sources: Sequence[int], targets: Sequence[int], *, windowed: bool = False) -> None:
        self.native.move(sources, targets, windowed, self._threads)
