"""The native CPU back end. A forward pass is recorded once and replayed in one call."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from sooner import _kernels
from sooner.backends.base import (
    AttentionSpec,
    Backend,
    Convolution,
    DeltaRule,
    ForwardPass,
    Gate,
    Indexer,
    KvSpec,
    KvStore,
    MatrixSpec,
    Norm,
    Ops,
    Rope,
    Routing,
    Segment,
    StateShape,
)
from sooner.backends.blocks import Rows
from sooner.backends.cpu_matrices import FORMATS, Packer, gate_fields
from sooner.backends.cpu_states import CpuStateStore
from sooner.backends.memory import map_zeros
from sooner.backends.variants import choose_variant


class CpuBackend(Backend):
    batch_invariant = True

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.variant = choose_variant()
        self.description = f"cpu ({self.variant.name})"
        self._packer = Packer(self.variant, threads)

    def load_matrix(self, spec: MatrixSpec, parts: Iterable[Rows], bias: torch.Tensor | None) -> _kernels.Matrix:
        return self._packer.load(spec, parts, bias)

    def kv_store(self, caches: Sequence[KvSpec], states: Sequence[StateShape] = ()) -> KvStore:
        return _CpuKvStore(caches, CpuStateStore(states, self.variant, self.threads) if states else None, self.threads)

    def compile(self, forward: Callable[[Ops[Any]], Sequence[Any]], store: KvStore) -> ForwardPass:
        assert isinstance(store, _CpuKvStore)
        program = _kernels.Program(self.variant, store.native, store.states.native if store.states else None)
        recorder = _Recorder(program, store.caches)
        results = forward(recorder)
        return _Replay(program, recorder.inputs, results, recorder.exchanges, self.threads)


class _CpuKvStore(KvStore):
    states: CpuStateStore | None

    def __init__(self, caches: Sequence[KvSpec], states: CpuStateStore | None, threads: int) -> None:
        self.caches, self.states = caches, states
        layers = [(FORMATS[cache.dtype], cache.kv_heads, cache.head_dim, cache.window > 0) for cache in caches]
        self.native = _kernels.KvStore(layers)
        self.window_page_bytes = self.native.page_bytes(True)
        self.page_bytes = self.native.page_bytes(False) + self.window_page_bytes
        self.memory, self._threads = {}, threads

    def allocate(self, pages: int, window_pages: int = 0) -> None:
        for windowed, count in ((False, pages), (True, window_pages or pages)):
            if size := self.native.page_bytes(windowed):
                self.native.attach(memory := map_zeros(count * size), windowed)
                self.memory[windowed] = memory.reshape(count, size)

    def move(self, sources: Sequence[int], targets: Sequence[int], *, windowed: bool = False) -> None:
        self.native.move(sources, targets, windowed, self._threads)


@dataclass(frozen=True)
class _Buffer:
    index: int
    width: int
    per_output: bool


class _Exchange(NamedTuple):
    buffer: _Buffer
    function: Callable[[torch.Tensor], None]


class _Recorder:
    """`Ops` that append to a native program."""

    def __init__(self, program: _kernels.Program, caches: Sequence[KvSpec]) -> None:
        self._program = program
        self._caches = caches
        self.inputs: list[_Buffer] = []
        self.exchanges: list[_Exchange] = []
        self._unused: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)

    def _buffer(self, width: int, *, per_output: bool = False) -> _Buffer:
        unused = self._unused[width, per_output]
        buffer = _Buffer(unused.pop() if unused else self._program.add_value(width, per_output), width, per_output)
        # Once the model drops a value, no later operation can read it, so all layers share a few buffers.
        weakref.finalize(buffer, unused.append, buffer.index)
        return buffer

    def input(self, width: int) -> _Buffer:
        self.inputs.append(_Buffer(self._program.add_value(width, False), width, per_output=False))
        return self.inputs[-1]

    def join(self, parts: Sequence[tuple[_Buffer, Norm | None]]) -> _Buffer:
        out, column = self._buffer(sum(x.width for x, _ in parts), per_output=parts[0][0].per_output), 0
        for x, norm in parts:
            self._program.place(x.index, out.index, x.width, 0, column, _norm_fields(norm), 1.0, False)
            column += x.width
        return out

    def columns(self, x: _Buffer, first: int, width: int) -> _Buffer:
        out = self._buffer(width, per_output=x.per_output)
        self._program.place(x.index, out.index, width, first, 0, _norm_fields(None), 1.0, False)
        return out

    def add(self, x: _Buffer, y: _Buffer, norm: Norm | None = None, factor: float = 1.0) -> _Buffer:
        self._program.place(y.index, x.index, y.width, 0, 0, _norm_fields(norm), factor, True)
        return x

    def scale(self, x: _Buffer, factor: float) -> _Buffer:
        self._program.place(x.index, x.index, x.width, 0, 0, _norm_fields(None), factor, False)
        return x

    def multiply(self, x: _Buffer, partner: _Buffer, gate: Gate) -> _Buffer:
        self._program.multiply(x.index, partner.index, gate_fields(gate))
        return x

    def weigh(self, x: _Buffer, scores: _Buffer) -> _Buffer:
        self._program.weigh(x.index, scores.index)
        return x

    def repeat(self, x: _Buffer, streams: int) -> _Buffer:
        return self._place_streams(x, x.width * streams, streams)

    def norm_streams(self, x: _Buffer, streams: int, norm: Norm) -> _Buffer:
        return self._place_streams(x, x.width, streams, norm)

    def sum_streams(self, x: _Buffer, streams: int, factor: float = 1.0) -> _Buffer:
        return self._place_streams(x, x.width // streams, streams, factor=factor)

    def _place_streams(
        self, x: _Buffer, width: int, streams: int, norm: Norm | None = None, factor: float = 1.0
    ) -> _Buffer:
        out = self._buffer(width, per_output=x.per_output)
        self._program.place_streams(x.index, out.index, streams, _norm_fields(norm), factor)
        return out

    def compare_streams(self, x: _Buffer, y: _Buffer, streams: int) -> _Buffer:
        out = self._buffer(streams, per_output=x.per_output)
        self._program.compare(x.index, y.index, out.index)
        return out

    def cap(self, x: _Buffer, limit: float) -> _Buffer:
        self._program.cap(x.index, limit)
        return x

    def embed(self, table: _kernels.Matrix) -> _Buffer:
        out = self._buffer(table.inputs)
        self._program.embed(table, out.index)
        return out

    def rotations(self, rope: Rope) -> _Buffer:
        out, short = self._buffer(2 * len(rope.inverse_frequencies)), rope.inverse_frequencies
        self._program.rotations(short, rope.long_frequencies or short, rope.scale, out.index, rope.shift)
        return out

    def linear(self, x: _Buffer, matrix: _kernels.Matrix, norm: Norm | None = None) -> _Buffer:
        out = self._buffer(matrix.outputs, per_output=x.per_output)
        self._program.linear(matrix, x.index, out.index, _norm_fields(norm), False)
        return out

    def add_linear(self, residual: _Buffer, x: _Buffer, matrix: _kernels.Matrix) -> _Buffer:
        self._program.linear(matrix, x.index, residual.index, _norm_fields(None), True)
        return residual

    def experts(
        self,
        x: _Buffer,
        norm: Norm | None,
        scores: _Buffer,
        routing: Routing,
        gate_up: _kernels.Matrix,
        down: _kernels.Matrix,
        residual: _Buffer | None,
    ) -> _Buffer:
        out = residual or self._buffer(down.outputs, per_output=x.per_output)
        choice = (routing.chosen, routing.renormalises, _floats(routing.scales))
        values = (x.index, scores.index, out.index)
        self._program.experts(gate_up, down, *values, _norm_fields(norm), *choice, residual is not None)
        return out

    def attention(self, qkv: _Buffer, rotations: _Buffer | None, spec: AttentionSpec, *choice: int) -> _Buffer:
        cache = self._caches[spec.cache]
        heads = qkv.width // cache.head_dim if spec.projections == "none" else cache.heads
        out = self._buffer(heads * cache.head_dim, per_output=qkv.per_output)
        self._attend(qkv, rotations, spec, heads, out.index, *choice)
        return out

    def sparse_attention(
        self,
        qkv: _Buffer,
        qk: _Buffer,
        rotations: _Buffer,
        group_rotations: _Buffer,
        spec: AttentionSpec,
        indexer: Indexer,
    ) -> _Buffer:
        chosen = self._buffer(indexer.groups)
        values = (qk.index, rotations.index, group_rotations.index, chosen.index)
        shape = (indexer.cache, indexer.heads, indexer.group_tokens, spec.reach.first_position)
        self._program.choose_groups(*values, *shape, _norm_fields(indexer.query_norm), _norm_fields(indexer.key_norm))
        return self.attention(qkv, rotations, spec, chosen.index, indexer.group_tokens)

    def cache(self, kv: _Buffer, rotations: _Buffer | None, spec: AttentionSpec) -> None:
        self._attend(kv, rotations, spec, heads=0, out=-1)

    def _attend(
        self, qkv: _Buffer, rotations: _Buffer | None, spec: AttentionSpec, heads: int, out: int, *choice: int
    ) -> None:
        norms = (spec.query_norm, spec.key_norm, spec.value_norm)
        self._program.attention(
            qkv.index,
            rotations.index if rotations else -1,
            out,
            spec.cache,
            heads,
            _kernels.Projections[spec.projections],
            spec.reach,
            [_norm_fields(norm)[0] for norm in norms],
            next((norm.epsilon for norm in norms if norm), 0.0),
            spec.scales,
            spec.scale_period,
            _floats(spec.sinks if heads else None),
            *choice,
        )

    def convolve(self, x: _Buffer, spec: Convolution) -> _Buffer:
        self._program.convolve(
            x.index, spec.state, _floats(spec.weights.T.flatten()), _floats(spec.bias), spec.activates
        )
        return x

    def convolve_blocks(self, x: _Buffer, own_weights: _Buffer, weights: torch.Tensor, block_rows: int) -> _Buffer:
        out = self._buffer(x.width, per_output=x.per_output)
        self._program.convolve_blocks(x.index, own_weights.index, out.index, block_rows, _floats(weights.flatten()))
        return out

    def delta_rule(self, x: _Buffer, rates: _Buffer, spec: DeltaRule) -> _Buffer:
        out = self._buffer(len(spec.decay_rates) * len(spec.norm.weight))
        weights = (_floats(spec.decay_rates), _floats(spec.step_biases), _norm_fields(spec.norm))
        self._program.delta_rule(x.index, rates.index, out.index, spec.state, *weights, gate_fields(spec.gate))
        return out

    def select_outputs(self, x: _Buffer) -> _Buffer:
        out = self._buffer(x.width, per_output=True)
        self._program.select_outputs(x.index, out.index)
        return out

    def exchange(self, x: _Buffer, function: Callable[[torch.Tensor], None]) -> _Buffer:
        self._program.pause()
        self.exchanges.append(_Exchange(replace(x), function))  # A copy, so that the buffer can still be reused.
        return x


def _floats(values: torch.Tensor | None) -> list[float]:
    return [] if values is None else values.tolist()


def _norm_fields(norm: Norm | None) -> tuple[list[float], float]:
    return (norm.weight.tolist(), norm.epsilon) if norm else ([], 0.0)


class _SharedRows:
    """Memory for a value that Python writes or reads."""

    def __init__(self, buffer: _Buffer) -> None:
        self.buffer = buffer
        self._reserve(64)  # Rows take memory only once they are written, and to move them costs milliseconds.

    def view(self, rows: int) -> torch.Tensor:
        if rows not in self._views:
            if rows > len(self._tensor):
                self._reserve(2 * rows)
            self._views[rows] = self._tensor[:rows]
        return self._views[rows]

    def _reserve(self, rows: int) -> None:
        width = self.buffer.width
        stride = width + -width % _kernels.ROW_PADDING
        self.memory: NDArray[np.float32] = map_zeros(4 * rows * stride).view(np.float32)
        self._tensor = torch.from_numpy(self.memory).view(rows, stride)[:, :width]
        self._views: dict[int, torch.Tensor] = {}


class _Replay:
    def __init__(
        self,
        program: _kernels.Program,
        inputs: Sequence[_Buffer],
        results: Sequence[_Buffer],
        exchanges: Sequence[_Exchange],
        threads: int,
    ) -> None:
        self.program, self._exchanges = program, exchanges
        buffers = {buffer.index: buffer for buffer in (*inputs, *results, *(one.buffer for one in exchanges))}
        self._shared = {index: _SharedRows(buffer) for index, buffer in buffers.items()}
        self._inputs, self._results = ([one.index for one in group] for group in (inputs, results))
        self._threads = threads

    def __call__(self, segments: Sequence[Segment], /, *inputs: torch.Tensor) -> list[torch.Tensor]:
        tokens = outputs = 0
        for segment in segments:
            tokens += len(segment.tokens)
            outputs += segment.outputs
        views = {index: one.view(outputs if one.buffer.per_output else tokens) for index, one in self._shared.items()}
        for index, rows in zip(self._inputs, inputs, strict=True):
            views[index].copy_(rows)

        def exchange(number: int) -> None:
            buffer, function = self._exchanges[number]
            function(views[buffer.index])

        bindings = [(index, shared.memory) for index, shared in self._shared.items()]
        self.program.run(segments, bindings, self._threads, exchange if self._exchanges else None)
        return [views[index] for index in self._results]
