"""The decoder over several ranks. The leader sends each step to the others, and alone gets logits and features."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic

import torch

from sooner import signals
from sooner.backends.base import Backend, Matrix, Ops, Segment, Value
from sooner.models.decoder import Decoder
from sooner.models.layout import DecoderLayout
from sooner.models.shard import Shard
from sooner.parallel.group import Group
from sooner.parallel.leader import STOP, Leader

_ALLOCATE, _FORWARD = "allocate", "forward"


class _SummingOps(Generic[Value]):
    """A back end's operations, with whatever enters the residual stream summed over the ranks."""

    def __init__(self, group: Group, ops: Ops[Value]) -> None:
        self._group, self._ops = group, ops

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def embed(self, table: Matrix) -> Value:
        return self._ops.exchange(self._ops.embed(table), self._group.sum)

    def add_linear(self, residual: Value, x: Value, matrix: Matrix) -> Value:
        part = self._ops.linear(x, matrix) if self._group.rank else self._ops.add_linear(residual, x, matrix)
        return self._ops.exchange(part, self._group.sum)


class DecoderShard(Decoder):
    def __init__(
        self,
        layout: DecoderLayout,
        backend: Backend,
        shard: Shard,
        group: Group,
        on_loaded: Callable[[int], object] = lambda size: None,
    ) -> None:
        super().__init__(layout, backend, on_loaded, wrap_ops=partial(_SummingOps, group))
        self.vocab_size, self.embedding = shard.whole.vocab_size, None
        self._shard, self._group = shard, group

    def forward(self, segments: Sequence[Segment]) -> torch.Tensor:
        own, width = self._shard.tokens, self._shard.tokens_per_rank
        renumbered = [
            one._replace(tokens=[token - own.start if token in own else width for token in one.tokens])
            for one in segments
        ]
        logits = super().forward(renumbered)
        if not len(logits):
            return logits.new_empty((0, self.vocab_size))
        return self._group.gather(logits[:, :width])[:, : self.vocab_size]

    def follow(self) -> None:
        """Does as the leader says, until it says stop."""
        while True:
            command, *arguments = self._group.listen()
            if command == STOP:
                return
            if command == _ALLOCATE:
                self.allocate(*arguments)
                self._group.collect(None)
            else:
                moves, segments = arguments
                for sources, targets in moves:
                    self._move(sources, targets)
                self.forward([Segment(*fields) for fields in segments])


class LeadingDecoder(DecoderShard):
    def __init__(
        self, layout: DecoderLayout, backend: Backend, shard: Shard, leader: Leader, on_loaded: Callable[[int], object]
    ) -> None:
        super().__init__(layout, backend, shard, leader.group, on_loaded)
        self._leader = leader
        self._moves: list[tuple[Sequence[int], Sequence[int]]] = []
        """Not yet sent: they matter to the next pass alone, and travel with it."""

    @property
    def fault(self) -> str | None:
        return self._leader.fault

    def allocate(self, pages: int) -> None:
        with self._leader.in_step():
            self._group.tell([_ALLOCATE, pages])
            super().allocate(pages)
            self._group.collect(None)

    def forward(self, segments: Sequence[Segment]) -> torch.Tensor:
        with signals.postponed(), self._leader.in_step():
            self._group.tell([_FORWARD, self._moves, segments])
            self._moves = []
            return super().forward(segments)

    def wait(self) -> None:
        with signals.postponed(), self._leader.in_step():
            super().wait()

    def close(self) -> None:
        self._leader.close()

    def _move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._moves.append((sources, targets))
        super()._move(sources, targets)
