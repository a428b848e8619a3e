"""The Triton back end."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from sooner.backends.base import Backend, ForwardPass, KvSpec, KvStore, MatrixSpec, Ops, StateShape
from sooner.backends.blocks import Rows
from sooner.backends.gpu.chips import Chip
from sooner.backends.gpu.launch import running_on
from sooner.backends.gpu.packing import GpuMatrix, pack
from sooner.backends.gpu.playback import BUCKETS, Replay
from sooner.backends.gpu.program import Program
from sooner.backends.gpu.states import GpuStateStore
from sooner.backends.gpu.store import GpuKvStore
from sooner.errors import OptionError

MAX_GUESSES = 1 << 21
_PROGRAMS_PER_PROCESSOR = 4


class TritonBackend(Backend):
    batch_invariant = True
    row_buckets = BUCKETS
    guesses: torch.Tensor

    def __init__(self, device: torch.device) -> None:
        """On the CPU it needs Triton's interpreter."""
        self.device, self.chip = device, Chip.of(device)
        self._replays: list[weakref.ref[Replay]] = []
        if device.type == "cuda":
            properties = torch.cuda.get_device_properties(device)
            self.description = f"{device} ({properties.name})"
            self._attention_programs = _PROGRAMS_PER_PROCESSOR * properties.multi_processor_count
        else:
            self.description, self._attention_programs = "triton (interpreted)", _PROGRAMS_PER_PROCESSOR
        with running_on(device):
            self.guesses = torch.zeros(MAX_GUESSES, dtype=torch.int32, device=device)

    def load_matrix(self, spec: MatrixSpec, parts: Iterable[Rows], bias: torch.Tensor | None) -> GpuMatrix:
        if spec.dtype == torch.int16:
            raise OptionError("weights=int16 is for CPUs without bfloat16 instructions; on a GPU, drop it")
        with running_on(self.device):
            return pack(spec, parts, bias, self.device, self.chip)

    def kv_store(self, caches: Sequence[KvSpec], states: Sequence[StateShape] = ()) -> KvStore:
        return GpuKvStore(caches, self.device, GpuStateStore(states, self.device) if states else None)

    def compile(self, forward: Callable[[Ops[Any]], Sequence[Any]], store: KvStore) -> ForwardPass:
        assert isinstance(store, GpuKvStore)
        with running_on(self.device):
            program = Program(store, self.guesses, self._attention_programs, self.chip)
            results = [
                value if value.buffer.tensor.dtype == torch.float32 else program.join([(value, None)])
                for value in forward(program)
            ]
            self._replays.append(weakref.ref(replay := Replay(program, results)))
            return replay

    def drop_graphs(self) -> None:
        for reference in self._replays:
            if replay := reference():
                replay.drop_graphs()
