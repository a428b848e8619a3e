"""Whether a model's weights fit into memory, and what to do if not."""

from dataclasses import dataclass

from sooner.errors import ModelError
from sooner.options import Options

GB = 10**9
WORKING_BYTES = 300 * 10**6
"""For activations, logits and drafters' tables."""


@dataclass(frozen=True)
class Allotment:
    """An equal part of a machine's memory, for one of several replicas that load at the same time."""

    replicas: int
    free: int
    """Before any of them started."""

    def left_beside(self, name: str, weight_bytes: int, options: Options) -> int:
        """What one replica has beside its weights."""
        if (needed := self.replicas * (weight_bytes + WORKING_BYTES)) > self.free:
            raise ModelError(
                f"{self.replicas} replicas of {name} need {needed / GB:.1f} GB of memory, "
                f"and {self.free / GB:.1f} GB is free; lower --replicas, or use {_smaller(options)}"
            )
        return self.free // self.replicas - weight_bytes


def fits(weight_bytes: int, available: int) -> bool:
    return weight_bytes + WORKING_BYTES <= available


def check_weights_fit(name: str, weight_bytes: int, available: int, options: Options) -> None:
    if not fits(weight_bytes, available):
        raise ModelError(
            f"{name} needs {(weight_bytes + WORKING_BYTES) / GB:.1f} GB of memory, "
            f"and {available / GB:.1f} GB is free; free some, or use {_smaller(options)}"
        )


def _smaller(options: Options) -> str:
    return {"int4": "", "int8": "weights=int4 or "}.get(options.weights, "weights=int8 or ") + "a smaller model"
