"""A table with a row for each token, which the ranks share."""

from typing import Literal

from sooner.backends.base import Value
from sooner.layers.builder import Builder
from sooner.layers.forward import Forward
from sooner.layers.residual import Scale


class Embedding:
    """With several ranks, a last row of zeros stands for every token that another rank has."""

    def __init__(
        self,
        b: Builder,
        name: str,
        vocab_size: int,
        *,
        width: int | None = None,
        factor: float = 1.0,
        role: Literal["table", "head"] = "table",
    ) -> None:
        kept = b.shard.tokens(vocab_size)
        zero_rows = b.shard.most_tokens(vocab_size) + 1 - len(kept) if b.shard.size > 1 else 0
        self.table = b.matrix({name: (vocab_size, kept)}, width, zero_rows=zero_rows, role=role)
        self._scale = Scale(factor)

    def __call__(self, forward: Forward[Value]) -> Value:
        return self._scale(forward, forward.total(forward.ops.embed(self.table)))
