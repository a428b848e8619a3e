"""The change that an adapter makes to one matrix, which is `up @ down`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch

from sooner.backends.blocks import dequantised
from sooner.weights.checkpoint import Checkpoint
from sooner.weights.lora.adapter import Adapter
from sooner.weights.lora.config import unsupported
from sooner.weights.safetensors_checkpoint import SafetensorsCheckpoint

_MOST_TOKENS = 512
"""Each adds one to the rank."""


class Delta(ABC):
    def __init__(self, adapter: Adapter, files: SafetensorsCheckpoint, target: str, keys: Mapping[str, str]) -> None:
        """`target` is PEFT's name for what it changes, and `keys` are its tensors by kind."""
        self._adapter, self._files, self.target, self._keys = adapter, files, target, keys
        self.rank, self._scale = adapter.config.rank(target), adapter.config.scale(target)
        self.is_dora = "lora_magnitude_vector" in keys

    @abstractmethod
    def check(self, outputs: int, inputs: int, experts: int) -> None:
        """That it fits so many matrices of this shape."""

    @abstractmethod
    def down(self, expert: int) -> torch.Tensor:
        """(rank, inputs), in float32."""

    @abstractmethod
    def up(self, expert: int) -> torch.Tensor:
        """(outputs, rank), in float32."""

    def magnitudes(self) -> torch.Tensor | None:
        """With DoRA, the length that each changed row is scaled to."""
        return self._read("lora_magnitude_vector").float() if self.is_dora else None

    def _require(self, **shapes: tuple[int, ...]) -> None:
        for kind, key in self._keys.items():
            if (stored := self._files.shape(key)) != shapes[kind]:
                raise self._adapter.misfit(f"has {key} in shape {stored}, where the model and r imply {shapes[kind]}")
            self._files.require({key: stored})

    def _read(self, kind: str) -> torch.Tensor:
        return self._files.read_shared(self._keys[kind])


class LinearDelta(Delta):
    """For all experts at once, A has the rows of one after another, and in B their columns take turns."""

    def check(self, outputs: int, inputs: int, experts: int) -> None:
        ranks = self.rank * experts
        self._require(lora_A=(ranks, inputs), lora_B=(outputs, ranks), lora_magnitude_vector=(outputs,))

    def down(self, expert: int) -> torch.Tensor:
        return self._read("lora_A")[expert * self.rank :][: self.rank].float()

    def up(self, expert: int) -> torch.Tensor:
        return torch.unflatten(self._read("lora_B"), 1, (self.rank, -1))[..., expert].float() * self._scale


class EmbeddingDelta(Delta):
    def check(self, outputs: int, inputs: int, experts: int) -> None:
        self._require(lora_embedding_A=(self.rank * experts, outputs), lora_embedding_B=(inputs, self.rank))

    def down(self, expert: int) -> torch.Tensor:
        return self._read("lora_embedding_B").T.float() * self._scale

    def up(self, expert: int) -> torch.Tensor:
        return self._read("lora_embedding_A").T.float()


class TokenDelta(Delta):
    """New rows for a few tokens. `table` is where the old ones are, and must be set before it is used."""

    table: tuple[Checkpoint, str]

    def check(self, outputs: int, inputs: int, experts: int) -> None:
        self._tokens, self._shape = self._adapter.config.trained_tokens(self.target), (outputs, inputs)
        self.rank = len(self._tokens)
        if not 0 < self.rank <= _MOST_TOKENS:
            raise unsupported(self._adapter.folder, f"has {self.rank} trainable_token_indices for {self.target}")
        if not all(0 <= token < outputs for token in self._tokens):
            raise self._adapter.misfit(f"has trainable_token_indices beyond the model's {outputs} tokens")
        self._require(trainable_tokens_delta=(self.rank * experts, inputs))

    def down(self, expert: int) -> torch.Tensor:
        checkpoint, name = self.table
        runs = (
            run for token in self._tokens for run in checkpoint.read_runs(name, self._shape, range(token, token + 1))
        )
        return self._read("trainable_tokens_delta") - torch.cat([dequantised(run).float().clone() for run in runs])

    def up(self, expert: int) -> torch.Tensor:
        return torch.zeros(self._shape[0], self.rank).scatter_(0, torch.tensor([self._tokens]), 1.0)
