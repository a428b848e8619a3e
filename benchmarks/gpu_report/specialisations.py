"""Notes which kernels a model launches, and compiles them. It takes neither a GPU nor memory for the weights."""

import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia_driver

from gpu_report.loading import unload
from sooner.backends.base import Backend, Matrix, MatrixSpec
from sooner.backends.blocks import Rows
from sooner.backends.gpu.backend import TritonBackend
from sooner.backends.gpu.chips import Chip
from sooner.backends.gpu.launch import Launch
from sooner.loading import models
from sooner.sampling.device import DeviceSampler

_FREE_BYTES = 80 * 10**9


class Card(NamedTuple):
    architecture: int
    shared_bytes: int
    """That one program may take."""

    @classmethod
    def of(cls, properties: Any) -> Self:
        return cls(10 * properties.major + properties.minor, properties.shared_memory_per_block_optin)


CARDS = {
    80: Card(80, 163 << 10),  # A100
    89: Card(89, 99 << 10),  # RTX 4090
    90: Card(90, 227 << 10),  # H100
    120: Card(120, 99 << 10),  # RTX 5090
}


class Usage(NamedTuple):
    shared: int
    registers: int
    spilled: int
    instructions: list[str]
    """Those for the tensor cores."""


class Collector:
    def __init__(self, card: Card) -> None:
        """From now on, this process compiles for the card. Triton must not be interpreting."""
        self.launches: dict[str, Launch] = {}
        """One for each specialisation."""
        self._card = card
        triton.runtime.driver.set_active(_Driver(card.architecture))

    @contextmanager
    def collecting(self) -> Iterator[Backend]:
        """Gives a back end whose tensors have shapes alone, whose comparisons hold, and whose sampler draws zeros."""
        with (
            mock.patch.object(Launch, "run", lambda launch: self._note(launch)),
            mock.patch.object(models, "free_memory", return_value=_FREE_BYTES),
            mock.patch.object(torch, "Generator", _CpuGenerator),
            mock.patch.object(torch.Tensor, "__bool__", lambda tensor: tensor.is_meta or bool(tensor.item())),
            mock.patch.object(DeviceSampler, "_download", lambda _, *vectors: [[0] * len(one) for one in vectors]),
        ):
            backend = _Weightless(torch.device("meta"))
            backend.chip = Chip(self._card.architecture // 10, self._card.shared_bytes)
            yield backend
        unload()  # Weights are packed for one card.

    def _note(self, launch: Launch) -> None:
        *_, bind = launch.kernel.device_caches[self._card.architecture]
        _, specialisation, options = bind(*launch.arguments, **launch.constants)
        self.launches.setdefault(
            f"{launch.kernel.__module__}.{launch.kernel.__name__} {specialisation} {options}", launch
        )


def inspect(launch: Launch) -> Usage:
    binary = _compile(launch)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = (int(re.search(rf"{name}:(\d+)", listing)[1]) for name in ("REG", "STACK"))
    ptx = binary.asm["ptx"]
    arrays = sum(
        size + -size % 16 for size in map(int, re.findall(r"__local_depot\d+\[(\d+)\]", ptx))
    )  # A sine has one.
    instructions = [name for name in ("wgmma", "mma.sync") if name in ptx]
    return Usage(binary.metadata.shared, registers, max(stack - arrays, 0), instructions)


def prepare_launcher(launch: Launch) -> None:
    """Up to 3.6, Triton compiles some C for each signature too, which needs the driver's library."""
    if hasattr(nvidia_driver, "make_launcher"):
        binary = _compile(launch)
        nvidia_driver.CudaLauncher(binary.src, binary.metadata)


def _compile(launch: Launch) -> Any:
    """By the way of a real launch, so that one finds it in the cache."""
    return launch.kernel.run(*launch.arguments, grid=launch.grid, warmup=True, **launch.constants)


class _Weightless(TritonBackend):
    def load_matrix(self, spec: MatrixSpec, parts: Iterable[Rows], bias: torch.Tensor | None) -> Matrix:
        return super().load_matrix(spec, [], bias)


class _CpuGenerator:
    def __new__(cls, device: object = None) -> Any:
        return torch._C.Generator()


class _Driver:
    """As much of Triton's driver as compiling needs. Each architecture is a device of its own."""

    def __init__(self, architecture: int) -> None:
        self._architecture = architecture

    def get_current_device(self) -> int:
        return self._architecture

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self._architecture, 32)
