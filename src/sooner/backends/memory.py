"""Memory for packed weights and KV pages."""

import contextlib
import mmap

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

HUGE_PAGE = 2 << 20
ARENA_BLOCK = 64 << 20


def map_zeros(size: int) -> NDArray[np.uint8]:
    """Zeroed memory, on huge pages where the system has them, that takes up room only once it is written."""
    try:
        mapping = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"cannot map {size} bytes") from error
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    return memory[-memory.ctypes.data % HUGE_PAGE :][:size]


def upload(integers: ArrayLike, device: torch.device) -> torch.Tensor:
    """As int32, without waiting for the device."""
    tensor = torch.from_numpy(np.ascontiguousarray(integers, np.int32))
    return tensor if device.type == "cpu" else send(tensor, torch.empty_like(tensor, device=device))


def send(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Copies to a device. From pinned memory, that need not wait for the work that a GPU has queued."""
    return target.copy_(source.pin_memory() if source.is_cpu and target.is_cuda else source, non_blocking=True)


class Arena:
    """Hands out aligned pieces of large mappings, so that small matrices share huge pages."""

    def __init__(self) -> None:
        self._free: NDArray[np.uint8] = np.empty(0, np.uint8)

    def take(self, size: int) -> NDArray[np.uint8]:
        size += -size % 64
        if size > ARENA_BLOCK // 4:
            return map_zeros(size)
        if size > len(self._free):
            self._free = map_zeros(ARENA_BLOCK)
        piece, self._free = self._free[:size], self._free[size:]
        return piece
