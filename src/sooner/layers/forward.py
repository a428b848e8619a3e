"""What the layers of one forward pass share."""

from collections.abc import Callable, Hashable
from typing import Generic

import torch

from sooner.backends.base import Matrix, Ops, Rope, Value
from sooner.weights.compound import with_compounds


class Forward(Generic[Value]):
    def __init__(self, ops: Ops[Value], rank: int = 0, sum_ranks: Callable[[torch.Tensor], None] | None = None) -> None:
        self.ops = with_compounds(ops)
        self.is_narrowed = False
        """Whether the pass has gone on with the rows of the outputs alone."""
        self._rank, self._sum_ranks = rank, sum_ranks
        self._shared: dict[Hashable, Value] = {}
        self._narrowed: dict[Hashable, Value] = {}

    @property
    def may_narrow_early(self) -> bool:
        """Not with several ranks, whose sums need at least one row."""
        return not (self.is_narrowed or self._sum_ranks)

    def narrow(self, x: Value) -> Value:
        self.is_narrowed = True
        return self.ops.select_outputs(x)

    def share(self, key: Hashable, value: Value) -> None:
        """Keeps a value with a row for each token, for later layers to read."""
        self._shared[key] = value

    def shared(self, key: Hashable) -> Value:
        if self.is_narrowed and key not in self._narrowed:
            self._narrowed[key] = self.ops.select_outputs(self._shared[key])
        return (self._narrowed if self.is_narrowed else self._shared)[key]

    def rotations(self, rope: Rope | None) -> Value | None:
        if rope and rope not in self._shared:
            self.share(rope, self.ops.rotations(rope))
        return self.shared(rope) if rope else None

    def total(self, part: Value) -> Value:
        """The sum of all ranks' parts."""
        return self.ops.exchange(part, self._sum_ranks) if self._sum_ranks else part

    def counted_once(self, residual: Value | None) -> Value | None:
        """Only one rank may add its part to the residual before they are summed."""
        return None if self._rank else residual

    def project(self, x: Value, matrix: Matrix, residual: Value | None) -> Value:
        """The product with a matrix whose inputs the ranks share, added to `residual` if there is one."""
        own = self.counted_once(residual)
        return self.total(self.ops.linear(x, matrix) if own is None else self.ops.add_linear(own, x, matrix))
