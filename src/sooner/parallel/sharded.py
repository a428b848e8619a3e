"""The decoder over several ranks. The leader sends each step to the others, and alone gets logits and features."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from sooner.backends.base import Backend, ForwardPass, Segment
from sooner.cache.paging import StateUse
from sooner.finding.lookup import find_model
from sooner.models.assistant import AssistantLayout
from sooner.models.decoder import Decoder
from sooner.models.layout import DecoderLayout
from sooner.parallel import torchrun
from sooner.parallel.group import Group
from sooner.parallel.leader import STOP, Leader
from sooner.system import signals
from sooner.weights.opening import open_checkpoint

_ALLOCATE, _ALLOCATE_STATES, _FORWARD = "allocate", "allocate_states", "forward"


class DecoderShard(Decoder):
    def __init__(
        self,
        layout: DecoderLayout,
        backend: Backend,
        group: Group,
        on_loaded: Callable[[int], object] = lambda size: None,
    ) -> None:
        group.drop_graphs = backend.drop_graphs
        super().__init__(layout, backend, on_loaded, sum_ranks=group.sum)
        self._shard, self._group, self._architecture = layout.shard, group, layout.architecture
        self._assistants: list[ForwardPass] = []

    def add_assistant(self, layout: AssistantLayout) -> ForwardPass:
        """`layout` is this rank's."""
        self._assistants.append(super().add_assistant(layout))
        return partial(self._assist, len(self._assistants) - 1)

    def forward(self, segments: Sequence[Segment]) -> torch.Tensor:
        logits = super().forward(segments)
        if not len(logits):
            return logits.new_empty((0, self.vocab_size))
        return self._group.gather(logits[:, : self._shard.most_tokens(self.vocab_size)])[:, : self.vocab_size]

    def _renumber(self, segments: Sequence[Segment]) -> Sequence[Segment]:
        own, width = self._shard.tokens(self.vocab_size), self._shard.most_tokens(self.vocab_size)
        return [
            one._replace(tokens=[token - own.start if token in own else width for token in one.tokens])
            for one in segments
        ]

    def load_assistants(self) -> None:
        """Those that the leader names, until it names none."""
        while named := self._group.listen():
            name, weights = named
            with open_checkpoint(find_model(name, progress=False)) as checkpoint:
                self.add_assistant(AssistantLayout(checkpoint, self._architecture, weights, self._shard))

    def follow(self) -> None:
        """Does as the leader says, until it says stop."""
        while True:
            command, *arguments = self._group.listen()
            if command == STOP:
                return
            if command == _FORWARD:
                self._follow_pass(*arguments)
            else:
                (self.allocate if command == _ALLOCATE else self.allocate_states)(*arguments)
                self._group.collect(None)

    def _follow_pass(self, moves: list[Any], folds: list[Any], fields: list[Any], assistant: int | None) -> None:
        for move in moves:
            self._move(*move)
        for paths in folds:
            self._fold([(StateUse(*use), nodes) for use, nodes in paths])
        segments = [Segment(*others)._replace(state=use and StateUse(*use)) for *others, use in fields]
        if assistant is None:
            self.forward(segments)
        else:
            self._assist(assistant, segments, torch.zeros(len(segments), self._architecture.config.hidden_size))

    def _assist(self, number: int, segments: Sequence[Segment], states: torch.Tensor) -> Sequence[torch.Tensor]:
        return self._assistants[number](self._renumber(segments), states)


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
        with self._in_pass(segments, assistant=None):
            return super().forward(segments)

    def add_assistant(self, layout: AssistantLayout) -> ForwardPass:
        layout = layout.for_rank(self._shard)  # First, so that a misfit is the same error as on one rank.
        folder = layout.checkpoint.folder
        is_named = torchrun.size() > 1 and layout.name != str(folder)  # Other hosts have caches of their own.
        with self._leader.in_step():
            self._group.tell([f"{layout.name}@{folder.name}" if is_named else str(folder.resolve()), layout.weights])
            return super().add_assistant(layout)

    def wait(self) -> None:
        with signals.postponed(), self._leader.in_step():
            super().wait()

    def close(self) -> None:
        self._leader.close()

    def _assist(self, number: int, segments: Sequence[Segment], states: torch.Tensor) -> Sequence[torch.Tensor]:
        with self._in_pass(segments, number):
            return super()._assist(number, segments, states)

    @contextmanager
    def _in_pass(self, segments: Sequence[Segment], assistant: int | None) -> Iterator[None]:
        with signals.postponed(), self._leader.in_step():
            self._group.tell([_FORWARD, self._moves, self._folds, segments, assistant])
            self._moves, self._folds = [], []
            yield

    def _fold(self, paths: Sequence[tuple[StateUse, Sequence[int]]]) -> None:
        self._folds.append(paths)
        super()._fold(paths)

    def _move(self, sources: Sequence[int], targets: Sequence[int], windowed: bool) -> None:
        self._moves.append((sources, targets, windowed))
        super()._move(sources, targets, windowed)
