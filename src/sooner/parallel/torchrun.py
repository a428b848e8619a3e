"""What `torchrun` tells the processes that it starts."""

import os

VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if size() > 1 else 0


def is_follower(tensor_parallel: int) -> bool:
    """Whether this process is to hold a shard for another's engine."""
    return tensor_parallel > 1 and rank() > 0


def size() -> int:
    """1 without `torchrun`."""
    return int(os.environ.get("WORLD_SIZE", 1))


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def local_size() -> int:
    """The ranks on this host."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))
