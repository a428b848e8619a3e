"""The small interface that a model is written against."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import torch

from sooner.backends.block_formats import MatrixFormat, MixedFormat, bytes_per_weight
from sooner.backends.blocks import Rows
from sooner.cache.disk.entries import Bytes
from sooner.cache.paging import StateUse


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
    window_pages: Sequence[int] = ()
    """Those of the layers with a window, if they have their own. Any page will do where the window has passed."""
    is_long: bool = False
    """Whether the whole text is longer than `Rope.short_length`."""
    state: StateUse | None = None
    """For a model with recurrent layers."""

    @classmethod
    def chain(cls, pages: Sequence[int], start: int, tokens: Sequence[int], outputs: int) -> "Segment":
        return cls(pages, start, tokens, range(-1, len(tokens) - 1), outputs)


class Gate(NamedTuple):
    """What turns a gate `g` and its partner `u` into one value.

    That is activation(g) * u, with GELU in its tanh form. The clamped one is g * sigmoid(sharpness * g) * (u + 1), with
    both limited.
    """

    activation: Literal["silu", "gelu", "clamped_silu", "sigmoid", "identity"]
    sharpness: float = 1.0
    limit: float = 0.0


SILU, GELU, SIGMOID, PRODUCT = Gate("silu"), Gate("gelu"), Gate("sigmoid"), Gate("identity")


@dataclass(frozen=True)
class MatrixSpec:
    """A linear layer, or an embedding table with a row for each output."""

    outputs: int
    inputs: int
    dtype: MatrixFormat
    """How it is kept; the integer types stand for the formats of backends/quantise.py."""
    gate: Gate | None = None
    """If set, it holds a gate's rows and then as many of its partner's."""
    experts: int = 1
    """How many matrices of this shape it holds, one after another."""
    is_exact: bool = False
    """Whether bfloat16 weights must give the same bits on every CPU, as all others do, even where that is slower."""

    @property
    def gated(self) -> bool:
        return self.gate is not None

    @property
    def bytes(self) -> int:
        return int(self.experts * self.outputs * self.inputs * (1 + self.gated) * bytes_per_weight(self.dtype))

    @property
    def bands(self) -> list["MatrixSpec"]:
        """Its runs of rows that have one format each."""
        if isinstance(self.dtype, MixedFormat):
            return [replace(self, outputs=rows, dtype=format, gate=None) for rows, format in self.dtype.bands]
        return [self]


@dataclass(frozen=True)
class KvSpec:
    """One layer's cache, which later layers may read too."""

    heads: int
    """Of the layer that writes it. 0 for an indexer's."""
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    """With torch.int8, attention rounds as `byte_cache.py` does."""
    window: int = 0
    """If not 0, no token reads further back than this."""


class ConvolutionShape(NamedTuple):
    """Its state is the inputs that its taps still reach."""

    channels: int
    taps: int


class DeltaShape(NamedTuple):
    """Its state is a matrix from keys to values for each value head. Neighbouring value heads share a key head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int


StateShape = ConvolutionShape | DeltaShape


@dataclass(frozen=True)
class Rope:
    """Of a head's first 2n dimensions, i and i + n turn together by `position * inverse_frequencies[i]`."""

    inverse_frequencies: tuple[float, ...] = field(repr=False)
    scale: float = 1.0
    """Multiplies cosines and sines, for queries and keys alike (YaRN's attention factor)."""
    short_length: int | None = None
    long_frequencies: tuple[float, ...] = field(default=(), repr=False)
    """Every token of a text that is longer than `short_length` turns by these instead (LongRoPE)."""
    shift: int = 0
    """Added to each position."""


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


@dataclass(frozen=True)
class AttentionSpec:
    cache: int
    scales: tuple[float, ...]
    """Of the scores: one for each `scale_period` positions of the query, and the last for all later ones."""
    reach: Reach = field(default_factory=Reach)
    projections: Literal["keys_and_values", "keys_as_values", "none"] = "keys_and_values"
    """What follows the queries in a row. With none, the cache is one that an earlier layer has written."""
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    """The three norms are of each head, and have one epsilon."""
    sinks: torch.Tensor | None = None
    """For each head, a score that joins the softmax and has no value."""
    scale_period: int = 1


class Indexer(NamedTuple):
    """Lets a token attend to the best few whole groups of tokens, and to the unfinished one.

    A group's key is the normed mean of its tokens' keys, turned as its first token. Its score is the sum of its
    positive products with the heads' queries. Ties go to the earliest.
    """

    cache: int
    heads: int
    group_tokens: int
    groups: int
    """How many are chosen."""
    query_norm: Norm
    key_norm: Norm


class Convolution(NamedTuple):
    """Causal, and of each channel by itself."""

    state: int
    weights: torch.Tensor
    """(channels, taps), the last tap for the token itself."""
    bias: torch.Tensor | None = None
    activates: bool = False
    """With SiLU."""


class DeltaRule(NamedTuple):
    """With unit keys k and queries q, a head takes S = d * S + k * b * (v - d * k'S), and gives q'S / sqrt(key size).

    Of a head's two rates, b is the sigmoid of the first, and d is exp(-decay_rate * softplus(second + step_bias)).
    """

    state: int
    decay_rates: torch.Tensor
    step_biases: torch.Tensor
    norm: Norm
    """Of each head's result, before it is gated."""
    gate: Gate


class Routing(NamedTuple):
    """A row goes to the `chosen` experts that score highest, weighted by the softmax. Ties go to the lowest."""

    chosen: int
    renormalises: bool = True
    """Whether the softmax is over the chosen alone."""
    scales: torch.Tensor | None = None
    """A further factor for each expert."""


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

    def columns(self, x: Value, first: int, width: int) -> Value:
        """A copy of some columns."""

    def add(self, x: Value, y: Value, norm: Norm | None = None, factor: float = 1.0) -> Value:
        """`x + norm(y) * factor`, which may overwrite `x`."""

    def scale(self, x: Value, factor: float) -> Value:
        """May overwrite `x`."""

    def multiply(self, x: Value, partner: Value, gate: Gate) -> Value:
        """With `x` as the gate, which it may overwrite."""

    def weigh(self, x: Value, scores: Value) -> Value:
        """Each of a row's equal parts times the sigmoid of its score. May overwrite `x`."""

    def repeat(self, x: Value, streams: int) -> Value:
        """So many copies side by side."""

    def norm_streams(self, x: Value, streams: int, norm: Norm) -> Value:
        """A copy in which each of a row's equal parts is normalised by itself."""

    def sum_streams(self, x: Value, streams: int, factor: float = 1.0) -> Value: ...

    def compare_streams(self, x: Value, y: Value, streams: int) -> Value:
        """For each stream, the square root of the dot product's size, at least 0.001, with its sign."""

    def cap(self, x: Value, limit: float) -> Value:
        """`limit * tanh(x / limit)`, which may overwrite `x`."""

    def rotations(self, rope: Rope) -> Value:
        """The cosines and sines at each token's position."""

    def linear(self, x: Value, matrix: Matrix, norm: Norm | None = None) -> Value: ...

    def add_linear(self, residual: Value, x: Value, matrix: Matrix) -> Value:
        """`residual + linear(x)`, which may overwrite `residual`."""

    def experts(
        self,
        x: Value,
        norm: Norm | None,
        scores: Value,
        routing: Routing,
        gate_up: Matrix,
        down: Matrix,
        residual: Value | None,
    ) -> Value:
        """The weighted sum of each row's experts, added to `residual` if there is one, which it may overwrite."""

    def attention(self, qkv: Value, rotations: Value | None, spec: AttentionSpec) -> Value:
        """Caches each token's key and value, then attends to the cached tokens and its ancestors. Overwrites `qkv`.

        If it caches nothing, it may be given the rows of the outputs alone.
        """

    def sparse_attention(
        self, qkv: Value, qk: Value, rotations: Value, group_rotations: Value, spec: AttentionSpec, indexer: Indexer
    ) -> Value:
        """As `attention`. A row of `qk`, which it overwrites, is the indexer's queries and then its key."""

    def cache(self, kv: Value, rotations: Value | None, spec: AttentionSpec) -> None:
        """Only caches each token's key and value. Overwrites `kv`."""

    def convolve(self, x: Value, spec: Convolution) -> Value:
        """Of the first columns. The others stay as they are. May overwrite `x`."""

    def convolve_blocks(self, x: Value, own_weights: Value, weights: torch.Tensor, block_rows: int) -> Value:
        """Causal within each run of so many rows. `weights` are (taps, channels), the first tap for the row itself.

        A row adds its own weights to them: for each tap, one for each group of neighbouring channels.
        """

    def delta_rule(self, x: Value, rates: Value, spec: DeltaRule) -> Value:
        """A row of `x` is queries, keys, values and gates. One of `rates` is all heads' first, then their second.

        Overwrites both.
        """

    def select_outputs(self, x: Value) -> Value:
        """The rows that need logits."""

    def exchange(self, x: Value, function: Callable[[torch.Tensor], None]) -> Value:
        """Lets `function` overwrite `x` in the middle of the pass. It may be given further rows, which mean nothing."""


class StateStore(ABC):
    """The memory of one model's recurrent layers: a slot for each state, and a row of the trail for each guess."""

    slot_bytes: int
    trail_row_bytes: int
    memory: Bytes
    """A row for each slot. Only the CPU's kernels have it."""

    @abstractmethod
    def allocate(self, slots: int) -> None: ...

    @abstractmethod
    def reserve_trail(self, rows: int) -> None:
        """Keeps the rows that there are."""

    @abstractmethod
    def restore(self, slot: int, source: int | None) -> None:
        """Without a source, to the state before any text."""

    @abstractmethod
    def fold(self, uses: Sequence[StateUse]) -> None:
        """Advances each state by the guesses on its trail, exactly as if they had been text."""


class KvStore(ABC):
    """The memory behind one model's KV pages."""

    states: StateStore | None = None
    caches: Sequence[KvSpec]
    page_bytes: int
    window_page_bytes = 0
    """The part of `page_bytes` that belongs to caches with a window, if those can have pages of their own."""
    memory: dict[bool, Bytes]
    """A row for each page, by whether it is that part. Only the CPU's kernels have it."""

    @abstractmethod
    def allocate(self, pages: int, window_pages: int = 0) -> None:
        """Without `window_pages`, all caches go by the same page numbers."""

    @abstractmethod
    def move(self, sources: Sequence[int], targets: Sequence[int], *, windowed: bool = False) -> None:
        """Copy between slots, numbered across pages. A target is never the source of a later pair.

        It moves either the part that `window_page_bytes` counts, or the rest.
        """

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
    def load_matrix(self, spec: MatrixSpec, parts: Iterable[Rows], bias: torch.Tensor | None) -> Matrix:
        """Takes the matrix as consecutive runs of rows, each valid until the next is taken.

        Rows of a `BlockFormat` come as `Blocks`, and others as tensors. Rows that are missing at the end are zeros.
        """

    @abstractmethod
    def kv_store(self, caches: Sequence[KvSpec], states: Sequence[StateShape] = ()) -> KvStore: ...

    @abstractmethod
    def compile(self, forward: Callable[[Ops[Any]], Sequence[Any]], store: KvStore) -> ForwardPass:
        """`forward` must make the same calls every time: a back end may record it once."""

    def drop_graphs(self) -> None:  # noqa: B027
        """Frees whatever it has recorded of calls to other ranks. Any thread may ask, even during a pass."""
