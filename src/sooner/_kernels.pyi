"""The CPU kernels in csrc/kernels. Every call checks its arrays and raises ValueError or TypeError."""

import enum
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

PAGE_TOKENS: int
ROW_PADDING: int
"""Rows of activations and logits are padded to a multiple of this."""

_Draw = tuple[int, float, int, float, float, int]
_State = tuple[int, int, Sequence[tuple[int, int]], int, Sequence[int]]
_Segment = tuple[Sequence[int], int, Sequence[int], Sequence[int], int, Sequence[int], bool, _State | None]
_Norm = tuple[Sequence[float], float]
_Gate = tuple[Activation, float, float]

class Format(enum.Enum):
    float32 = 0
    bfloat16 = 1
    exact_bfloat16 = 2
    float16 = 3
    int8 = 4
    int4 = 5
    int16 = 6

class Codes(enum.Enum):
    bits4 = 0
    bits5 = 1
    bits6 = 2
    bits8 = 3
    table4 = 4
    small2 = 5
    small3 = 6
    small4 = 7
    fp8 = 8

class Entry(enum.Enum):
    none = 0
    int8 = 1
    exponent = 2
    float16 = 3
    bfloat16 = 4
    float32 = 5

class Source(enum.Enum):
    planes = 0
    Q8_0 = 1
    Q4_0 = 2
    Q4_1 = 3
    Q5_0 = 4
    Q5_1 = 5
    Q4_K = 6
    Q5_K = 7
    Q6_K = 8
    IQ4_NL = 9
    IQ4_XS = 10
    MXFP4 = 11

class Activation(enum.Enum):
    none = 0
    silu = 1
    gelu = 2
    clamped_silu = 3
    sigmoid = 4
    identity = 5

class Projections(enum.Enum):
    keys_and_values = 0
    keys_as_values = 1
    none = 2

class Variant:
    @property
    def name(self) -> str: ...
    def draw(self, logits: NDArray[np.float32], draws: Sequence[_Draw], threads: int) -> list[int]: ...
    def rank(
        self, logits: NDArray[np.float32], draws: Sequence[_Draw], count: int, sharpness: float, threads: int
    ) -> list[tuple[list[int], list[float]]]: ...
    def filter(
        self, logits: NDArray[np.float32], draws: Sequence[_Draw], out: NDArray[np.float32], threads: int
    ) -> None: ...
    def noise(self, key: int, bits: NDArray[np.uint32], gumbel: NDArray[np.float32]) -> None: ...
    def read(self, data: NDArray[np.float32], streams: int, prefetch_bytes: int, threads: int) -> None: ...

def supported_variants() -> list[Variant]: ...

class BlockLayout:
    def __init__(self, codes: Codes, planes: Sequence[tuple[Entry, int]], table: Sequence[int], /) -> None:
        """As a `BlockFormat`, with a type and a span for each of the five planes."""

class Matrix:
    def __init__(
        self,
        variant: Variant,
        format: Format | BlockLayout | Sequence[Matrix],
        outputs: int,
        inputs: int,
        gate: _Gate,
        experts: int,
        /,
    ) -> None:
        """One that is made of bands takes neither memory nor rows. The bands must have their memory already."""
    @property
    def bytes(self) -> int: ...
    @property
    def outputs(self) -> int: ...
    @property
    def inputs(self) -> int: ...
    def attach(self, memory: NDArray[np.uint8], bias: Sequence[float]) -> None: ...
    def pack(
        self, rows: NDArray[np.uint8], format: Format, expert: int, first_output: int, is_up: bool, threads: int
    ) -> None: ...
    def repack(
        self,
        source: Source,
        codes: NDArray[np.uint8],
        planes: Sequence[tuple[NDArray[np.uint8], int] | None],
        groups: NDArray[np.int64],
        expert: int,
        first_output: int,
        is_up: bool,
        threads: int,
        /,
    ) -> None:
        """A plane is its bytes and its span. `groups` are the stored groups that make up a row."""

class KvStore:
    def __init__(self, layers: Sequence[tuple[Format, int, int, bool]], /) -> None:
        """A layer is its format, its KV heads, their size, and whether it lies in the window pages."""
    def page_bytes(self, windowed: bool, /) -> int: ...
    def attach(self, memory: NDArray[np.uint8], windowed: bool, /) -> None: ...
    def move(self, sources: Sequence[int], targets: Sequence[int], windowed: bool, threads: int, /) -> None: ...

class StateStore:
    def __init__(self, layers: Sequence[Sequence[int]], /) -> None:
        """A layer is a convolution's channels and taps, then a delta rule's key and value heads and their sizes."""
    @property
    def slot_floats(self) -> int: ...
    @property
    def trail_floats(self) -> int: ...
    def attach_states(self, memory: NDArray[np.float32]) -> None: ...
    def attach_trail(self, memory: NDArray[np.float32]) -> None: ...
    def fold(self, variant: Variant, uses: Sequence[_State], threads: int, /) -> None: ...

class Program:
    def __init__(self, variant: Variant, store: KvStore, states: StateStore | None = None) -> None: ...
    def add_value(self, width: int, per_output: bool, /) -> int: ...
    def embed(self, table: Matrix, out: int, /) -> None: ...
    def rotations(
        self, frequencies: Sequence[float], long_frequencies: Sequence[float], scale: float, out: int, shift: int = 0
    ) -> None: ...
    def linear(self, matrix: Matrix, source: int, out: int, norm: _Norm, accumulate: bool, /) -> None: ...
    def experts(
        self,
        gate_up: Matrix,
        down: Matrix,
        source: int,
        scores: int,
        out: int,
        norm: _Norm,
        chosen: int,
        renormalises: bool,
        scales: Sequence[float],
        accumulate: bool,
        /,
    ) -> None: ...
    def place(
        self,
        source: int,
        out: int,
        width: int,
        from_column: int,
        to_column: int,
        norm: _Norm,
        factor: float,
        accumulate: bool,
        /,
    ) -> None: ...
    def place_streams(self, source: int, out: int, streams: int, norm: _Norm, factor: float, /) -> None: ...
    def compare(self, x: int, y: int, out: int, /) -> None: ...
    def convolve_blocks(
        self, source: int, own_weights: int, out: int, block_rows: int, weights: Sequence[float], /
    ) -> None: ...
    def multiply(self, x: int, partner: int, gate: _Gate, /) -> None: ...
    def cap(self, x: int, limit: float, /) -> None: ...
    def attention(
        self,
        qkv: int,
        rotations: int,
        out: int,
        layer: int,
        heads: int,
        projections: Projections,
        reach: tuple[int, int, bool],
        norms: Sequence[Sequence[float]],
        epsilon: float,
        scales: Sequence[float],
        scale_period: int,
        sinks: Sequence[float],
        chosen: int = -1,
        group_tokens: int = 0,
    ) -> None:
        """`rotations` may be -1, and so may `out` without heads. The norms are of queries, keys and values."""
    def choose_groups(
        self,
        qk: int,
        rotations: int,
        group_rotations: int,
        out: int,
        layer: int,
        heads: int,
        group_tokens: int,
        first_position: int,
        query_norm: _Norm,
        key_norm: _Norm,
        /,
    ) -> None: ...
    def weigh(self, x: int, scores: int, /) -> None: ...
    def convolve(self, x: int, layer: int, weights: Sequence[float], bias: Sequence[float], activates: bool, /) -> None:
        """The weights are [tap][channel]."""
    def delta_rule(
        self,
        x: int,
        rates: int,
        out: int,
        layer: int,
        decay_rates: Sequence[float],
        step_biases: Sequence[float],
        norm: _Norm,
        gate: _Gate,
        /,
    ) -> None: ...
    def select_outputs(self, source: int, out: int, /) -> None: ...
    def pause(self) -> None:
        """Here a run calls `on_pause` with the number of earlier pauses."""
    def run(
        self,
        segments: Sequence[_Segment],
        bindings: Sequence[tuple[int, NDArray[np.float32]]],
        threads: int,
        on_pause: Callable[[int], object] | None = None,
    ) -> None: ...
