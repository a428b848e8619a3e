"""Records a model's operations as a native program."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from sooner import _kernels
from sooner.backends.base import (
    AttentionSpec,
    Convolution,
    DeltaRule,
    Gate,
    Indexer,
    KvSpec,
    Norm,
    Rope,
    Routing,
)
from sooner.backends.cpu_matrices import gate_fields


@dataclass(frozen=True)
class Buffer:
    index: int
    width: int
    per_output: bool


class Exchange(NamedTuple):
    buffer: Buffer
    function: Callable[[torch.Tensor], None]


class Recorder:
    """`Ops` that append to a native program."""

    def __init__(self, program: _kernels.Program, caches: Sequence[KvSpec]) -> None:
        self._program = program
        self._caches = caches
        self.inputs: list[Buffer] = []
        self.exchanges: list[Exchange] = []
        self._unused: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)

    def _buffer(self, width: int, *, per_output: bool = False) -> Buffer:
        unused = self._unused[width, per_output]
        buffer = Buffer(unused.pop() if unused else self._program.add_value(width, per_output), width, per_output)
        # Once the model drops a value, no later operation can read it, so all layers share a few buffers.
        weakref.finalize(buffer, unused.append, buffer.index)
        return buffer

    def input(self, width: int) -> Buffer:
        self.inputs.append(Buffer(self._program.add_value(width, False), width, per_output=False))
        return self.inputs[-1]

    def join(self, parts: Sequence[tuple[Buffer, Norm | None]]) -> Buffer:
        out, column = self._buffer(sum(x.width for x, _ in parts), per_output=parts[0][0].per_output), 0
        for x, norm in parts:
            self._program.place(x.index, out.index, x.width, 0, column, _norm_fields(norm), 1.0, False)
            column += x.width
        return out

    def columns(self, x: Buffer, first: int, width: int) -> Buffer:
        out = self._buffer(width, per_output=x.per_output)
        self._program.place(x.index, out.index, width, first, 0, _norm_fields(None), 1.0, False)
        return out

    def add(self, x: Buffer, y: Buffer, norm: Norm | None = None, factor: float = 1.0) -> Buffer:
        self._program.place(y.index, x.index, y.width, 0, 0, _norm_fields(norm), factor, True)
        return x

    def scale(self, x: Buffer, factor: float) -> Buffer:
        self._program.place(x.index, x.index, x.width, 0, 0, _norm_fields(None), factor, False)
        return x

    def multiply(self, x: Buffer, partner: Buffer, gate: Gate) -> Buffer:
        self._program.multiply(x.index, partner.index, gate_fields(gate))
        return x

    def weigh(self, x: Buffer, scores: Buffer) -> Buffer:
        self._program.weigh(x.index, scores.index)
        return x

    def repeat(self, x: Buffer, streams: int) -> Buffer:
        return self._place_streams(x, x.width * streams, streams)

    def norm_streams(self, x: Buffer, streams: int, norm: Norm) -> Buffer:
        return self._place_streams(x, x.width, streams, norm)

    def sum_streams(self, x: Buffer, streams: int, factor: float = 1.0) -> Buffer:
        return self._place_streams(x, x.width // streams, streams, factor=factor)

    def _place_streams(
        self, x: Buffer, width: int, streams: int, norm: Norm | None = None, factor: float = 1.0
    ) -> Buffer:
        out = self._buffer(width, per_output=x.per_output)
        self._program.place_streams(x.index, out.index, streams, _norm_fields(norm), factor)
        return out

    def compare_streams(self, x: Buffer, y: Buffer, streams: int) -> Buffer:
        out = self._buffer(streams, per_output=x.per_output)
        self._program.compare(x.index, y.index, out.index)
        return out

    def cap(self, x: Buffer, limit: float) -> Buffer:
        self._program.cap(x.index, limit)
        return x

    def embed(self, table: _kernels.Matrix) -> Buffer:
        out = self._buffer(table.inputs)
        self._program.embed(table, out.index)
        return out

    def rotations(self, rope: Rope) -> Buffer:
        out, short = self._buffer(2 * len(rope.inverse_frequencies)), rope.inverse_frequencies
        self._program.rotations(short, rope.long_frequencies or short, rope.scale, out.index, rope.shift)
        return out

    def linear(self, x: Buffer, matrix: _kernels.Matrix, norm: Norm | None = None) -> Buffer:
        out = self._buffer(matrix.outputs, per_output=x.per_output)
        self._program.linear(matrix, x.index, out.index, _norm_fields(norm), False)
        return out

    def add_linear(self, residual: Buffer, x: Buffer, matrix: _kernels.Matrix) -> Buffer:
        self._program.linear(matrix, x.index, residual.index, _norm_fields(None), True)
        return residual

    def experts(
        self,
        x: Buffer,
        norm: Norm | None,
        scores: Buffer,
        routing: Routing,
        gate_up: _kernels.Matrix,
        down: _kernels.Matrix,
        residual: Buffer | None,
    ) -> Buffer:
        out = residual or self._buffer(down.outputs, per_output=x.per_output)
        choice = (routing.chosen, routing.renormalises, _floats(routing.scales))
        values = (x.index, scores.index, out.index)
        self._program.experts(gate_up, down, *values, _norm_fields(norm), *choice, residual is not None)
        return out

    def attention(self, qkv: Buffer, rotations: Buffer | None, spec: AttentionSpec, *choice: int) -> Buffer:
        cache = self._caches[spec.cache]
        heads = qkv.width // cache.head_dim if spec.projections == "none" else cache.heads
        out = self._buffer(heads * cache.head_dim, per_output=qkv.per_output)
        self._attend(qkv, rotations, spec, heads, out.index, *choice)
        return out

    def sparse_attention(
        self,
        qkv: Buffer,
        qk: Buffer,
        rotations: Buffer,
        group_rotations: Buffer,
        spec: AttentionSpec,
        indexer: Indexer,
    ) -> Buffer:
        chosen = self._buffer(indexer.groups)
        values = (qk.index, rotations.index, group_rotations.index, chosen.index)
        shape = (indexer.cache, indexer.heads, indexer.group_tokens, spec.reach.first_position)
        self._program.choose_groups(*values, *shape, _norm_fields(indexer.query_norm), _norm_fields(indexer.key_norm))
        return self.attention(qkv, rotations, spec, chosen.index, indexer.group_tokens)

    def cache(self, kv: Buffer, rotations: Buffer | None, spec: AttentionSpec) -> None:
        self._attend(kv, rotations, spec, heads=0, out=-1)

    def _attend(
        self, qkv: Buffer, rotations: Buffer | None, spec: AttentionSpec, heads: int, out: int, *choice: int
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

    def convolve(self, x: Buffer, spec: Convolution) -> Buffer:
        self._program.convolve(
            x.index, spec.state, _floats(spec.weights.T.flatten()), _floats(spec.bias), spec.activates
        )
        return x

    def convolve_blocks(self, x: Buffer, own_weights: Buffer, weights: torch.Tensor, block_rows: int) -> Buffer:
        out = self._buffer(x.width, per_output=x.per_output)
        self._program.convolve_blocks(x.index, own_weights.index, out.index, block_rows, _floats(weights.flatten()))
        return out

    def delta_rule(self, x: Buffer, rates: Buffer, spec: DeltaRule) -> Buffer:
        out = self._buffer(len(spec.decay_rates) * len(spec.norm.weight))
        weights = (_floats(spec.decay_rates), _floats(spec.step_biases), _norm_fields(spec.norm))
        self._program.delta_rule(x.index, rates.index, out.index, spec.state, *weights, gate_fields(spec.gate))
        return out

    def select_outputs(self, x: Buffer) -> Buffer:
        out = self._buffer(x.width, per_output=True)
        self._program.select_outputs(x.index, out.index)
        return out

    def exchange(self, x: Buffer, function: Callable[[torch.Tensor], None]) -> Buffer:
        self._program.pause()
        self.exchanges.append(Exchange(replace(x), function))  # A copy, so that the buffer can still be reused.
        return x


def _floats(values: torch.Tensor | None) -> list[float]:
    return [] if values is None else values.tolist()


def _norm_fields(norm: Norm | None) -> tuple[list[float], float]:
    return (norm.weight.tolist(), norm.epsilon) if norm else ([], 0.0)
