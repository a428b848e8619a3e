"""What kernels need to know of a GPU."""

from typing import Any, NamedTuple

import torch


class Chip(NamedTuple):
    major: int = 9
    """Of its compute capability."""
    shared_bytes: int = 227 << 10
    """The most that one program may have."""

    @classmethod
    def of(cls, device: torch.device) -> "Chip":
        """The interpreter plays an H100."""
        if device.type != "cuda":
            return cls()
        properties: Any = torch.cuda.get_device_properties(device)
        return cls(properties.major, properties.shared_memory_per_block_optin)

    @property
    def multiplies_by_warp(self) -> bool:
        """With `mma.sync`, from registers. Otherwise the tensor cores read shared memory while the threads go on."""
        return self.major in (8, 12)
