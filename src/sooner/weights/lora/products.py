"""A matrix with an adapter's change beside it. Adding the two beforehand would round the change away."""

from dataclasses import dataclass

from sooner.backends.base import PRODUCT, Matrix, Norm, Ops, Value
from sooner.weights.compound import Compound


@dataclass(frozen=True)
class Beside(Compound):
    """base(x) * scales + up(down(x))"""

    base: Matrix
    down: Matrix
    up: Matrix
    scales: Matrix | None = None
    """For DoRA. It has no weights but zeros, and gives its bias."""

    def linear(self, ops: Ops[Value], x: Value, norm: Norm | None) -> Value:
        inner, y = ops.linear(x, self.down, norm), ops.linear(x, self.base, norm)
        if self.scales is not None:
            y = ops.multiply(y, ops.linear(inner, self.scales), PRODUCT)
        return ops.add_linear(y, inner, self.up)

    def add_linear(self, ops: Ops[Value], residual: Value, x: Value) -> Value:
        if self.scales is not None:
            return super().add_linear(ops, residual, x)
        return ops.add_linear(ops.add_linear(residual, x, self.base), ops.linear(x, self.down), self.up)


@dataclass(frozen=True)
class Widened(Compound):
    """The base's columns and then those of `up` are one matrix, so that a gate stays part of its product."""

    matrix: Matrix
    down: Matrix

    def linear(self, ops: Ops[Value], x: Value, norm: Norm | None) -> Value:
        return ops.linear(ops.join([(x, norm), (ops.linear(x, self.down, norm), None)]), self.matrix)


@dataclass(frozen=True)
class AdaptedTable(Compound):
    """An embedding, a head, or both with a change for each."""

    base: Matrix
    head: Matrix
    lookup: tuple[Matrix, Matrix] | None
    """A narrow table, and what widens its rows."""

    def linear(self, ops: Ops[Value], x: Value, norm: Norm | None) -> Value:
        return ops.linear(x, self.head, norm)

    def embed(self, ops: Ops[Value]) -> Value:
        x = ops.embed(self.base)
        return ops.add_linear(x, ops.embed(self.lookup[0]), self.lookup[1]) if self.lookup else x


def unadapted(table: Matrix) -> Matrix:
    return table.base if isinstance(table, AdaptedTable) else table
