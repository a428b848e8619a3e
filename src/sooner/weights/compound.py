"""Matrices that take several of a back end's operations. Layers use them like any other."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch

from sooner.backends.base import Gate, Matrix, Norm, Ops, Value


class Compound(ABC):
    @abstractmethod
    def linear(self, ops: Ops[Value], x: Value, norm: Norm | None) -> Value: ...

    def add_linear(self, ops: Ops[Value], residual: Value, x: Value) -> Value:
        return ops.add(residual, self.linear(ops, x, None))

    def embed(self, ops: Ops[Value]) -> Value:
        raise NotImplementedError


@dataclass(frozen=True)
class Apart(Compound):
    """Parts that cannot share a matrix. With a gate, there are two."""

    parts: Sequence[Matrix]
    gate: Gate | None

    def linear(self, ops: Ops[Value], x: Value, norm: Norm | None) -> Value:
        results = [ops.linear(x, part, norm) for part in self.parts]
        return ops.multiply(results[0], results[1], self.gate) if self.gate else ops.join([(y, None) for y in results])


class Reordered(Compound):
    """Its matrix takes these of the `inputs` columns, and zeros for each -1."""

    def __init__(self, matrix: Matrix, columns: torch.Tensor, inputs: int, device: torch.device) -> None:
        self._matrix, self._inputs = matrix, inputs
        self._columns, self._is_padding = columns.clamp(min=0).to(device), (columns < 0).to(device)
        self._padding = int((columns < 0).sum())

    def linear(self, ops: Ops[Value], x: Value, norm: Norm | None) -> Value:
        whole, rest = divmod(self._padding, self._inputs)
        room = [(x, None)] * whole + ([(ops.columns(x, 0, rest), None)] if rest else [])
        return ops.linear(ops.exchange(ops.join([(x, norm), *room]), self._reorder), self._matrix)

    def _reorder(self, rows: torch.Tensor) -> None:
        """A GPU's rows may be padded, and its graph can take nothing from the host."""
        rows = rows[:, : len(self._columns)]
        rows.copy_(rows.gather(1, self._columns.expand_as(rows)))
        if self._padding:
            rows.masked_fill_(self._is_padding, 0)


def with_compounds(ops: Ops[Value]) -> Ops[Value]:
    return cast("Ops[Value]", _CompoundOps(ops))


class _CompoundOps:
    def __init__(self, ops: Ops[Any]) -> None:
        self._ops = ops

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def embed(self: Any, table: Matrix) -> Any:
        return table.embed(self) if isinstance(table, Compound) else self._ops.embed(table)

    def linear(self: Any, x: Any, matrix: Matrix, norm: Norm | None = None) -> Any:
        return matrix.linear(self, x, norm) if isinstance(matrix, Compound) else self._ops.linear(x, matrix, norm)

    def add_linear(self: Any, residual: Any, x: Any, matrix: Matrix) -> Any:
        if isinstance(matrix, Compound):
            return matrix.add_linear(self, residual, x)
        return self._ops.add_linear(residual, x, matrix)
