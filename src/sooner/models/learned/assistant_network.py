"""Gemma 4's assistant, as a drafter's network."""

from collections.abc import Sequence

import torch

from sooner.backends.base import Segment
from sooner.models.assistant import AssistantLayout
from sooner.models.decoder import Decoder
from sooner.models.learned.network import spread


class AssistantNetwork:
    """It has no cache, and needs of the target's hidden states only the last before the newest token."""

    def __init__(self, layout: AssistantLayout, target: Decoder) -> None:
        self.target, self._run = target, target.add_assistant(layout)
        self._chosen = layout.chosen_clusters
        self._clusters = layout.read_clusters().to(target.device) if layout.clusters else None

    def __call__(self, segments: Sequence[Segment], states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Logits, and the states to go on from."""
        states, logits, *clusters = self._run(segments, states)
        if self._clusters is None:
            return logits, states
        # The whole head in int8 serves a level of the tree sooner than each row's own clusters can be gathered.
        tokens = self._clusters[clusters[0].topk(self._chosen).indices].flatten(1)
        return spread(logits.gather(1, tokens), tokens, logits.shape[1]), states
