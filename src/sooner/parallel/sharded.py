"""The decoder over several ranks. The leader sends each step to the others, and alone gets logits and features."""

from collections.abc import Callable, Sequence

import torch

from sooner.backends.base import Backend, Segment
from sooner.cache.states import StateUse
from sooner.models.decoder import Decoder
from sooner.models.layout import DecoderLayout
from sooner.parallel.group import Group
from sooner.parallel.leader import STOP, Leader
from sooner.system import signals

_ALLOCATE, _ALLOCATE_STATES, _FORWARD = "allocate", "allocate_states", "forward"


class DecoderShard(Decoder):
    def __init__(
        self,
        layout: DecoderLayout,
        backend: Backend,
        group: Group,
        on_loaded: Callable[[int], object] = lambda size: None,
    ) -> None:
        super().__init__(layout, backend, on_loaded, sum_ranks=group.sum)
        self._shard, self._group = layout.shard, group

    def forward(self, segments: Sequence[Segment]) -> torch.Tensor:
        own, width = self._shard.tokens(self.vocab_size), self._shard.most_tokens(self.vocab_size)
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
            if command != _FORWARD:
                (self.allocate if command == _ALLOCATE else self.allocate_states)(*arguments)
                self._group.collect(None)
            else:
                moves, folds, segments = arguments
                for move in moves:
                    self._move(*move)
                for paths in folds:
                    self._fold([(StateUse(*use), nodes) for use, nodes in paths])
                self.forward([Segment(*fields)._replace(state=use and StateUse(*use)) for *fields, use in segments])


class LeadingDecoder(DecoderShard):
    def __init__(
        self, layout: DecoderLayout, backend: Backend, leader: Leader, on_loaded: Callable[[int], object]
    ) -> None:
        super().__init__(layout, backend, leader.group, on_loaded)
        self._leader = leader
        self._moves: list[tuple[Sequence[int], Sequence[int], bool]] = []
        self._folds: list[Sequence[tuple[StateUse, Sequence[int]]]] = []
        """Not yet sent: they matter to the next pass alone, and travel with it."""

    @property
    def fault(self) -> str | None:
        return self._leader.fault

    def allocate(self, pages: int, window_pages: int = 0) -> None:
        with self._leader.in_step():
            self._group.tell([_ALLOCATE, pages, window_pages])
            super().allocate(pages, window_pages)
            self._group.collect(None)

    def allocate_states(self, slots: int) -> None:
        with self._leader.in_step():
            self._group.tell([_ALLOCATE_STATES, slots])
            super().allocate_states(slots)
            self._group.collect(None)

    def forward(self, segments: Sequence[Segment]) -> torch.Tensor:
        with signals.postponed(), self._leader.in_step():
            self._group.tell([_FORWARD, self._moves, self._folds, segments])
            self._moves, self._folds = [], []
            return super().forward(segments)

    def wait(self) -> None:
        with signals.postponed(), self._leader.in_step():
            super().wait()

    def close(self) -> None:
        self._leader.close()

    def _fold(self, paths: Sequence[tuple[StateUse, Sequence[int]]]) -> None:
        self._folds.append(paths)
        super()._fold(paths)

    def _move(self, sources: Sequence[int], targets: Sequence[int], windowed: bool) -> None:
        self._moves.append((sources, targets, windowed))
        super()._move(sources, targets, windowed)
