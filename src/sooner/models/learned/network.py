"""What the learned drafters' networks share: weights, a KV store and the way to the target's vocabulary."""

from abc import ABC, abstractmethod

import numpy as np
import torch

from sooner.backends.base import Backend, Norm
from sooner.models.decoder import Decoder, load_stack
from sooner.models.layout import DecoderLayout, Stack
from sooner.models.learned.layout import LearnedLayout
from sooner.models.learned.passes import Passes


class Network(ABC):
    def __init__(self, layout: LearnedLayout, target: Decoder, target_layout: DecoderLayout, backend: Backend) -> None:
        self.config = config = layout.config
        checkpoint = layout.checkpoint
        self.vocab_size = target.vocab_size
        self.kv = backend.kv_store(layout.kv)
        self.features = target.share_features(config.feature_layers)
        self.device, self._guesses = backend.device, backend.guesses
        self._target_ids = None if (ids := layout.target_ids()) is None else ids.to(self.device)
        norms = {
            name: Norm(checkpoint.read(f"{name}.weight", (width,)).float(), config.norm_eps)
            for name, width in layout.norms.items()
        }
        self._matrices = {name: load_stack(stack, checkpoint, backend) for name, stack in layout.stacks.items()}
        if "embedding" not in self._matrices:
            table = target_layout.stacks["embedding"]
            is_sharded = target.embedding is None
            self._matrices["embedding"] = (
                load_stack(table, target_layout.checkpoint, backend) if is_sharded else target.embedding
            )
        if "head" not in self._matrices:  # A copy, since in int8 it takes half the time of the target's own.
            rows = {target_layout.head_name: target.vocab_size}
            self._matrices["head"] = load_stack(Stack(layout.head, rows, False), target_layout.checkpoint, backend)
        self._passes = Passes(config, self._matrices, norms, layout.target.hidden_size)
        self._compile(layout, backend)

    def widen(self, logits: torch.Tensor) -> torch.Tensor:
        """Over the target's vocabulary."""
        if self._target_ids is None:
            return logits
        if not logits.is_cpu:
            return logits.new_full((len(logits), self.vocab_size), -np.inf).index_copy_(1, self._target_ids, logits)
        wide, ids = np.full((len(logits), self.vocab_size), -np.inf, np.float32), self._target_ids.numpy()
        for row, narrow in zip(wide, logits.numpy(), strict=True):
            row[ids] = narrow
        return torch.from_numpy(wide)

    @abstractmethod
    def _compile(self, layout: LearnedLayout, backend: Backend) -> None: ...
