"""Whether a model's weights fit into memory, and what to do if not."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from sooner.errors import DeviceError, ModelError

GB = 10**9
WORKING_BYTES = 300 * 10**6
"""For activations, logits and drafters' tables."""
_GGUF_BITS = {"Q8_0": 8.5, "Q6_K": 6.6, "Q5_K_M": 5.8, "Q4_K_M": 5.1, "IQ4_XS": 4.5, "Q3_K_M": 4.2, "Q2_K": 3.4}
"""For each weight, in memory. The mixtures vary a little with the model."""

Savings = Callable[[], Mapping[str, float]]
"""Other formats of a model, from the largest, and the bytes that each would save. Only a refusal asks for them."""


@dataclass(frozen=True)
class Allotment:
    """An equal part of a machine's memory, for one of several replicas that load at the same time."""

    replicas: int
    free: int
    """Before any of them started."""

    def left_beside(self, name: str, weight_bytes: int, savings: Savings = dict) -> int:
        """What one replica has beside its weights."""
        if (needed := self.replicas * (weight_bytes + WORKING_BYTES)) > self.free:
            smaller = _smaller(weight_bytes, self.free // self.replicas, savings)
            raise ModelError(
                f"{self.replicas} replicas of {name} need {needed / GB:.1f} GB of memory, "
                f"and {self.free / GB:.1f} GB is free; lower --replicas, or use {smaller}"
            )
        return self.free // self.replicas - weight_bytes


def fits(weight_bytes: int, available: int) -> bool:
    return weight_bytes + WORKING_BYTES <= available


def check_weights_fit(name: str, weight_bytes: int, available: int, savings: Savings = dict) -> None:
    if not fits(weight_bytes, available):
        raise DeviceError(
            f"{name} needs {(weight_bytes + WORKING_BYTES) / GB:.1f} GB of memory, "
            f"and {available / GB:.1f} GB is free; free some, or use {_smaller(weight_bytes, available, savings)}"
        )


def gguf_sizes(weights: int) -> dict[str, float]:
    return {f"its {name} file": weights * bits / 8 for name, bits in _GGUF_BITS.items()}


def _smaller(weight_bytes: int, available: int, savings: Savings) -> str:
    needs = {name: weight_bytes - saved + WORKING_BYTES for name, saved in savings().items() if saved > 0}
    fitting = [f"{name} ({needed / GB:.1f} GB)" for name, needed in needs.items() if needed <= available]
    return " or ".join(filter(None, [", ".join(fitting[:3]), "a smaller model"]))
