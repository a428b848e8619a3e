"""A forward pass, recorded once as kernels over static buffers."""

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from sooner.backends.base import AttentionSpec, Norm, Rope
from sooner.backends.gpu import attention, batch, product
from sooner.backends.gpu.launch import Call, Launch
from sooner.backends.gpu.product import GpuMatrix
from sooner.backends.gpu.rows import Placement, place, rotate
from sooner.backends.gpu.store import GpuKvStore

Extent = Literal["table", "rows", "outputs", "partials"]
"""What a buffer has a row for."""


@dataclass(eq=False)
class Buffer:
    extent: Extent
    tensor: torch.Tensor
    """Its padding stays zero, so that products need no mask."""

    @property
    def count_at(self) -> int:
        return int(batch.OUTPUTS.value if self.extent == "outputs" else batch.ROWS.value)

    def most(self, rows: int) -> int:
        return min(rows, len(self.tensor))


@dataclass(frozen=True)
class Activations:
    buffer: Buffer
    width: int


class Program:
    """`Ops` that note what to launch. Values that only a product reads are kept in its input type."""

    def __init__(self, store: GpuKvStore, guesses: torch.Tensor, attention_programs: int) -> None:
        self.store = store
        self.buffers: list[Buffer] = []
        self.inputs: list[Activations] = []
        self.vocab_size = sys.maxsize
        self.table = self._buffer("table", 1, torch.int32)
        self._guesses, self._attention_programs = guesses, attention_programs
        self._partials: Buffer | None = None
        self._steps: list[Callable[[torch.Tensor, int], Launch | Call]] = []
        self._unused: defaultdict[tuple[Extent, int, torch.dtype], list[Buffer]] = defaultdict(list)

    def launches(self, rows: int) -> list[Launch | Call]:
        """For batches of up to `rows`, on the buffers as they are now."""
        return [step(self.table.tensor, rows) for step in self._steps]

    def input(self, width: int) -> Activations:
        self.inputs.append(Activations(self._buffer("rows", product.padded(width), torch.float32), width))
        return self.inputs[-1]

    def embed(self, table: GpuMatrix) -> Activations:
        result, out = self._value("rows", table.spec.inputs)
        self.vocab_size, guesses = min(self.vocab_size, table.spec.outputs), self._guesses
        self._steps.append(lambda described, rows: product.embed(described, rows, guesses, table, out.tensor))
        return result

    def join(self, parts: Sequence[tuple[Activations, Norm | None]], dtype: torch.dtype = torch.float32) -> Activations:
        result, out = self._value(parts[0][0].buffer.extent, sum(x.width for x, _ in parts), dtype)
        column = 0
        for x, norm in parts:
            self._place(x.buffer, out, Placement(x.width, column, norm and self._on_device(norm)))
            column += x.width
        return result

    def rotations(self, rope: Rope) -> Activations:
        result, out = self._value("rows", 2 * len(rope.inverse_frequencies))
        frequencies = torch.tensor(rope.inverse_frequencies, dtype=torch.float32, device=self.store.device)
        self._steps.append(lambda table, rows: rotate(table, rows, frequencies, float(rope.scale), out.tensor))
        return result

    def linear(self, x: Activations, matrix: GpuMatrix, norm: Norm | None = None) -> Activations:
        dtype = self._input_type(matrix) if matrix.spec.gated else torch.float32
        result, out = self._value(x.buffer.extent, matrix.spec.outputs, dtype)
        self._multiply(x, matrix, norm, out, adds=False)
        return result

    def add_linear(self, residual: Activations, x: Activations, matrix: GpuMatrix) -> Activations:
        self._multiply(x, matrix, None, residual.buffer, adds=True)
        return residual

    def attention(self, qkv: Activations, rotations: Activations, how: AttentionSpec) -> Activations:
        store, spec, source, programs = self.store, self.store.spec, qkv.buffer, self._attention_programs
        self._write_cache(source, rotations.buffer, how, spec.heads)
        result, out = self._value("rows", spec.heads * spec.head_dim, spec.dtype)
        self._partials = runs = self._partials or self._buffer("partials", attention.partial_width(spec), torch.float32)
        self._steps += [
            lambda table, _: attention.attend(
                table, programs, source.tensor, store.layers[how.cache], runs.tensor, spec, how.reach, how.scales[0]
            ),
            lambda table, rows: attention.fold_runs(table, rows, runs.tensor, out.tensor, spec),
        ]
        return result

    def cache(self, kv: Activations, rotations: Activations, how: AttentionSpec) -> None:
        self._write_cache(kv.buffer, rotations.buffer, how, heads=0)

    def select_outputs(self, x: Activations) -> Activations:
        result, out = self._value("outputs", x.width)
        self._place(x.buffer, out, Placement(x.width, selects_outputs=True))
        return result

    def exchange(self, x: Activations, function: Callable[[torch.Tensor], None]) -> Activations:
        buffer = x.buffer
        self._steps.append(lambda _, rows: Call(function, buffer.tensor[: buffer.most(rows)]))
        return x

    def _input_type(self, matrix: GpuMatrix) -> torch.dtype:
        return self.store.spec.dtype if matrix.bits else matrix.dtype

    def _multiply(self, x: Activations, matrix: GpuMatrix, norm: Norm | None, out: Buffer, *, adds: bool) -> None:
        if norm or x.buffer.tensor.dtype != self._input_type(matrix):
            x = self.join([(x, norm)], self._input_type(matrix))
        source = x.buffer
        self._steps.append(
            lambda table, rows: product.multiply(
                table, out.count_at, out.most(rows), source.tensor, matrix, out.tensor, adds
            )
        )

    def _place(self, source: Buffer, out: Buffer, how: Placement) -> None:
        self._steps.append(
            lambda table, rows: place(table, out.count_at, out.most(rows), source.tensor, out.tensor, how)
        )

    def _write_cache(self, qkv: Buffer, rotations: Buffer, how: AttentionSpec, heads: int) -> None:
        store, layer = self.store, how.cache
        norms = how.key_norm and (self._on_device(how.query_norm or how.key_norm), self._on_device(how.key_norm))
        self._steps.append(
            lambda table, rows: attention.write_cache(
                table, rows, qkv.tensor, rotations.tensor, store.layers[layer], store.spec, heads, norms
            )
        )

    def _on_device(self, norm: Norm) -> Norm:
        return Norm(norm.weight.to(self.store.device, torch.float32), float(norm.epsilon))

    def _value(self, extent: Extent, width: int, dtype: torch.dtype = torch.float32) -> tuple[Activations, Buffer]:
        """Steps hold the buffer alone, so that it serves again once the model drops the value."""
        unused = self._unused[extent, width, dtype]
        value = Activations(unused.pop() if unused else self._buffer(extent, product.padded(width), dtype), width)
        weakref.finalize(value, unused.append, value.buffer)
        return value, value.buffer

    def _buffer(self, extent: Extent, width: int, dtype: torch.dtype) -> Buffer:
        self.buffers.append(Buffer(extent, torch.zeros((0, width), dtype=dtype, device=self.store.device)))
        return self.buffers[-1]
