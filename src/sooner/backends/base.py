"""The small interface that a model is written against."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from sooner.backends.quantise import BITS, GROUP


class Segment(NamedTuple):
    """One request's part of a batch. A prompt chunk, a chain and a tree are all tokens with parents."""

    pages: Sequence[int]
    start: int
    """How many tokens are in the cache, in order. Node i goes in slot `start + i`."""
    tokens: Sequence[int]
    """The tokens of the last nodes. Earlier nodes, if any, ran in earlier passes."""
    parents: Sequence[int]
    """For every node, an earlier node, or -1 to follow the cached tokens."""
    outputs: int
    """How many of the last tokens need logits."""

    @classmethod
    def chain(cls, pages: Sequence[int], start: int, tokens: Sequence[int], outputs: int) -> "Segment":
        return cls(pages, start, tokens, range(-1, len(tokens) - 1), outputs)


@dataclass(frozen=True)
class MatrixSpec:
    """A linear layer, or an embedding table with a row for each output."""

    outputs: int
    inputs: int
    dtype: torch.dtype
    """How it is kept; torch.int8 and torch.int4 stand for groups of 32 with a scale each."""
    gated: bool = False
    """Whether it holds a gate's rows, then as many up rows, and yields silu(gate) * up."""

    @property
    def bytes(self) -> int:
        bytes_per_weight = BITS[self.dtype] / 8 + 2 / GROUP if self.dtype in BITS else self.dtype.itemsize
        return int(self.outputs * self.inputs * (1 + self.gated) * bytes_per_weight)


@dataclass(frozen=True)
class KvSpec:
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype


class Norm(NamedTuple):
    """RMSNorm."""

    weight: torch.Tensor
    epsilon: float


class Reach(NamedTuple):
    """Which positions a token attends to."""

    window: int = 0
    """How many, its own included; 0 for all."""
    first_position: int = 0
    looks_ahead: bool = False
    """Whether it also sees the rest of its segment, which must be a chain, as far as the window goes."""


Matrix = Any
"""Whatever `Backend.load_matrix` returns."""

Value = TypeVar("Value")


class Ops(Protocol[Value]):
    """The operations of one forward pass. A value has a row of activations for each token of the batch."""

    def input(self, width: int) -> Value:
        """The next of the tensors that the pass is called with."""

    def embed(self, table: Matrix) -> Value: ...

    def join(self, parts: Sequence[tuple[Value, Norm | None]]) -> Value:
        """A copy of the values side by side, each normalised if it has a norm."""

    def rotations(self, inverse_frequencies: Sequence[float], scale: float) -> Value:
        """RoPE's cosines and sines at each token's position."""

    def linear(self, x: Value, matrix: Matrix, norm: Norm | None = None) -> Value: ...

    def add_linear(self, residual: Value, x: Value, matrix: Matrix) -> Value:
        """`residual + linear(x)`, which may overwrite `residual`."""

    def attention(
        self, qkv: Value, rotations: Value, layer: int, reach: Reach, qk_norms: tuple[Norm, Norm] | None
    ) -> Value:
        """Caches each token's key and value, then attends to the cached tokens and its ancestors. Overwrites `qkv`."""

    def cache(self, kv: Value, rotations: Value, layer: int, key_norm: Norm | None) -> None:
        """Only caches each token's key and value. Overwrites `kv`."""

    def select_outputs(self, x: Value) -> Value:
        """The rows that need logits."""

    def exchange(self, x: Value, function: Callable[[torch.Tensor], None]) -> Value:
        """Lets `function` overwrite `x` in the middle of the pass. It may be given further rows, which mean nothing."""


class KvStore(ABC):
    """The memory behind one model's KV pages."""

    spec: KvSpec
    page_bytes: int

    @abstractmethod
    def allocate(self, pages: int) -> None: ...

    @abstractmethod
    def move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copy between slots, numbered across pages. A target is never the source of a later pair."""

    def wait(self) -> None:  # noqa: B027
        """Until the work that was queued is done, so that it can be timed."""


class ForwardPass(Protocol):
    def __call__(self, segments: Sequence[Segment], /, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        """The model's results in float32, valid until the next call. Each input has a row for each token."""


class Backend(ABC):
    description: str
    batch_invariant: bool
    device = torch.device("cpu")
    row_buckets: Sequence[int] = ()
    """Row counts up to which a pass costs about the same."""
    guesses: torch.Tensor | None = None
    """If logits are sampled on the device: drawn tokens that the host has not seen. Token -1 - i stands for entry i."""
    loaded: dict[Any, Matrix] | None = None
    """If set, the matrices that need not be loaded again, under keys that begin with their spec."""

    @abstractmethod
    def load_matrix(self, spec: MatrixSpec, parts: Iterable[torch.Tensor], bias: torch.Tensor | None) -> Matrix:
        """Takes the matrix as consecutive runs of rows, each valid until the next is taken."""

    @abstractmethod
    def kv_store(self, spec: KvSpec) -> KvStore: ...

    @abstractmethod
    def compile(self, forward: Callable[[Ops[Any]], Sequence[Any]], store: KvStore) -> ForwardPass:
        """`forward` must make the same calls every time: a back end may record it once."""
