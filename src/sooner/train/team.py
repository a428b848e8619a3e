"""The processes that `torchrun` started, or this one alone."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
from torch import distributed

from sooner.parallel import torchrun

Value = TypeVar("Value")

_PATIENCE = timedelta(hours=6)
"""One rank may still be writing answers long after the others. `torchrun` itself ends them all if one dies."""


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def agree(self, value: Value = None) -> Value:  # type: ignore[assignment]
        """The leader's value, once every rank has come this far. Clocks differ, so the leader's decides."""
        if self.size == 1:
            return value
        values = [value] * self.size
        distributed.all_gather_object(values, value)
        return values[0]

    def average(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            distributed.all_reduce(tensor)
            tensor /= self.size


def local_device(name: str) -> str:
    """Under `torchrun`, each process takes a GPU of its own."""
    has_own = name in ("auto", "cuda") and torchrun.size() > 1 and torch.cuda.is_available()
    return f"cuda:{torchrun.local_rank()}" if has_own else name


@contextmanager
def joining(device: torch.device) -> Iterator[Team]:
    if torchrun.size() == 1:
        yield Team()
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    try:
        yield Team(distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
