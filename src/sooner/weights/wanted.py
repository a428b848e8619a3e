"""What layers ask for, in terms that hold for any kind of file."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch

from sooner.backends.base import Gate, Matrix, MatrixSpec
from sooner.backends.block_formats import MatrixFormat


class Part(NamedTuple):
    """One linear layer of the checkpoint."""

    name: str
    """Without ".weight". For experts, "{}" stands for the number of each."""
    outputs: int
    kept: range
    """The outputs that this rank computes."""


@dataclass(frozen=True, kw_only=True)
class WantedMatrix:
    """Linear layers that share an input, and run as one matrix."""

    parts: tuple[Part, ...]
    inputs: int
    kept_inputs: range
    fused: str | None = None
    """The name of a tensor that may hold all the parts instead, and all the experts."""
    is_interleaved: bool = False
    """Whether that tensor is (experts, inputs, outputs), with the parts' outputs taking turns.

    If it is quantised, it is (experts, outputs, inputs) all the same.
    """
    has_bias: bool = False
    gate: Gate | None = None
    experts: int = 0
    chosen: int = 0
    """How many of the experts a token reads."""
    zero_rows: int = 0
    """After the kept ones."""
    role: Literal["body", "table", "head", "router"] = "body"
    """A table is only looked up. A head's and a router's errors matter more than others'."""

    def spec(self, dtype: MatrixFormat) -> MatrixSpec:
        outputs = sum(len(part.kept) for part in self.parts) // (2 if self.gate else 1) + self.zero_rows
        return MatrixSpec(outputs, len(self.kept_inputs), dtype, self.gate, max(self.experts, 1))


class WantedNgrams(NamedTuple):
    """A table that stays on disk. Each n-gram of 2 to `longest` tokens picks one of its rows for each head."""

    name: str
    longest: int
    heads: int
    """For each length."""
    width: int
    """Of a token's rows side by side."""
    boundary: int
    """No n-gram reaches back past this token. It also stands for those before the text."""


class Supplier(Protocol):
    def matrix(self, wanted: WantedMatrix) -> Matrix: ...

    def tensor(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        """A small one, in float32."""


class Inventory:
    """A supplier that only notes what is asked for. Its matrices are their specs, and its tensors are ones."""

    def __init__(self) -> None:
        self.matrices: list[WantedMatrix] = []
        self.tensors: dict[str, tuple[int, ...]] = {}

    def matrix(self, wanted: WantedMatrix) -> MatrixSpec:
        self.matrices.append(wanted)
        return wanted.spec(torch.float32)

    def tensor(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        self.tensors[name] = shape
        return torch.ones(()).expand(shape)
