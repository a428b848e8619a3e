"""Gemma 4's assistant, with EAGLE-2's dynamic tree."""

from collections.abc import Sequence

import torch

from sooner.backends.base import Segment
from sooner.drafters.base import DraftContext, Outcome
from sooner.drafters.neural.neural_drafter import NeuralDrafter
from sooner.drafters.neural.row_states import State, copy_states, keep_states, stack_states
from sooner.drafters.neural.tree_builder import TreeBuilder
from sooner.models.learned.assistant_network import AssistantNetwork
from sooner.tree import ROOT


class AssistantDrafter(NeuralDrafter):
    """A guess sees the target's cache, and knows of the guesses before it only through its state."""

    width = 8
    depth = 8

    def __init__(self, network: AssistantNetwork, name: str, *, branches: bool, samples: bool) -> None:
        super().__init__(name, branches=branches, samples=samples)
        self._network, self.reads_placeholders = network, network.target.reads_placeholders
        self._states: dict[DraftContext, State] = {}
        """The target's last hidden state before each request's newest token."""

    def observe(self, outcomes: Sequence[Outcome], logits: torch.Tensor | None) -> None:
        self._builders = {}
        if rows := [one.first_row + 1 + [ROOT, *one.tree.follow(one.new_tokens[:-1])][-1] for one in outcomes]:
            states = copy_states(self._network.target.final_states, rows)
            self._states.update(zip((outcome.context for outcome in outcomes), states, strict=True))

    def release(self, context: DraftContext) -> None:
        self._states.pop(context, None)
        self._builders.pop(context, None)

    def _begin(self, context: DraftContext, place: int) -> TreeBuilder | None:
        if context not in self._states:
            return None
        return TreeBuilder(context, self.depth, branches=self._branches, pages=(), slots=self.width * self.depth)

    def _root_logits(self, builders: Sequence[TreeBuilder]) -> torch.Tensor:
        return self._logits_below(builders)

    def _logits_below(self, builders: Sequence[TreeBuilder]) -> torch.Tensor:
        rows = [(builder, row) for builder in builders for row in builder.level]
        segments, above = [], []
        for builder, row in rows:
            context, token = builder.context, builder.token_at(row)
            segments.append(Segment(context.pages, builder.start - 2, [token], [ROOT], 1, context.window_pages))
            above.append(self._states[context] if row == ROOT else builder.states[builder.fed.parents[row]])
        logits, states = self._network(segments, stack_states(above))
        keep_states(builders, states)
        return logits
