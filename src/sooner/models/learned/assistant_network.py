"""Gemma 4's assistant, as a drafter's network."""

from collections.abc import Sequence

import torch

from sooner.backends.base import Segment
from sooner.models.decoder import Decoder
from sooner.models.learned.assistant import AssistantLayout
from sooner.models.learned.network import spread


class AssistantNetwork:
    """It has no cache, and needs of the target's hidden states only the last before the newest token."""

    def __init__(self, layout: AssistantLayout, target: Decoder) -> None:
        self.target, self._run = target, target.add_assistant(layout)
        self._chosen, self._clusters = layout.chosen_clusters, layout.read_clusters() if layout.clusters else None

    def __call__(self, segments: Sequence[Segment], states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Logits, and the states to go on from."""
        scores, normed, states = self._run(segments, states)
        if self._clusters is None:
            return scores, states
        members, head = self._clusters
        tokens = members[scores.topk(self._chosen).indices.cpu()].flatten(1)
        # Row by row, since a product's rounding may vary with the batch.
        logits = torch.stack([head[own].float() @ row for own, row in zip(tokens, normed.cpu(), strict=True)])
        return spread(logits, tokens, len(head)), states
