"""The operations that read a matrix."""

import torch

from sooner.backends.base import Norm
from sooner.backends.gpu import product
from sooner.backends.gpu.product import GpuMatrix
from sooner.backends.gpu.recording import Activations, Buffer
from sooner.backends.gpu.row_ops import RowOps


class ProductOps(RowOps):
    """Values that only a product reads are kept in its input type."""

    def embed(self, table: GpuMatrix) -> Activations:
        result, out = self._value("rows", table.spec.inputs)
        self.vocab_size, guesses = min(self.vocab_size, table.spec.outputs), self._guesses
        self._steps.append(lambda described, rows: product.embed(described, rows, guesses, table, out.tensor))
        return result

    def linear(self, x: Activations, matrix: GpuMatrix, norm: Norm | None = None) -> Activations:
        dtype = self._input_type(matrix) if matrix.spec.gated else torch.float32
        result, out = self._value(x.buffer.extent, matrix.spec.outputs, dtype)
        self._multiply(x, matrix, norm, out, adds=False)
        return result

    def add_linear(self, residual: Activations, x: Activations, matrix: GpuMatrix) -> Activations:
        self._multiply(x, matrix, None, residual.buffer, adds=True)
        return residual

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
