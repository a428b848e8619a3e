"""Which tensors make up a learned drafter. All are accounted for, since a misread one would go unnoticed."""

import math
from dataclasses import replace

import torch

from sooner.backends.base import MatrixSpec
from sooner.errors import ModelError
from sooner.finding.lookup import model_name
from sooner.models.config import Config
from sooner.models.footprint import extra_bytes
from sooner.models.learned.config import LearnedConfig
from sooner.models.learned.passes import Passes
from sooner.weights.checkpoint import Checkpoint
from sooner.weights.reader import WeightReader
from sooner.weights.unused import require_exactly
from sooner.weights.wanted import Inventory, Supplier

_TRAINING_ONLY = ("verifier_lm_head.weight", "verifier_norm.weight", "rotary_emb.inv_freq")


class LearnedLayout:
    def __init__(self, config: LearnedConfig, checkpoint: Checkpoint, target: Config, weights: str) -> None:
        self.config, self.checkpoint, self.target, self.weights = config, checkpoint, target, weights
        self.name, self.vocab_size = model_name(checkpoint.folder), config.draft_vocab_size
        self.reader = WeightReader(checkpoint, weights)
        self.outline = self.build(inventory := Inventory())
        """Its matrices are their specs."""
        self._check_fit()
        self.tensors = self._head_tensors()
        """Those that are read as they are."""
        self.shapes = self.reader.shapes(inventory) | self.tensors
        require_exactly(checkpoint, self.shapes, config.kind, ("d2t", "t2d", *_TRAINING_ONLY))

        fc = inventory.matrices[0]
        self.caches = [replace(cache, dtype=self.reader.kv_type(fc)) for cache in self.outline.builder.caches]
        self._specs = [*map(self.reader.spec, inventory.matrices)]
        if "head" not in self.outline.matrices:
            self._specs.append(MatrixSpec(self.vocab_size, config.hidden_size, self.reader.spec(fc).dtype))
        self.bytes = sum(spec.bytes for spec in self._specs) + 2 * sum(map(math.prod, self.tensors.values()))

    def bytes_on(self, device: torch.device) -> int:
        passes_with_logits = 2 if self.config.kind == "EAGLE-3" or self.config.markov_rank else 1
        return self.bytes + extra_bytes(device, self._specs, passes_with_logits * self.vocab_size)

    def build(self, supplier: Supplier) -> Passes:
        return Passes(self.config, self.target, supplier, self.checkpoint.names)

    def _check_fit(self) -> None:
        count, width, full = len(self.config.feature_layers), self.target.hidden_size, self.target.vocab_size
        if (inputs := self.checkpoint.shape("fc.weight")[-1]) != count * width:
            raise self._misfit(
                f"takes {inputs} features, but {count} layers of hidden size {width} give {count * width}"
            )
        if "embedding" in self.outline.matrices and (rows := self.checkpoint.shape("embed_tokens.weight")[0]) != full:
            raise self._misfit(f"has a vocabulary of {rows}, and the model of {full}")
        if not self.outline.matrices.keys() >= {"embedding", "head"} and self.config.hidden_size != width:
            raise self._misfit(f"has a hidden size of {self.config.hidden_size}, and the model of {width}")

    def _head_tensors(self) -> dict[str, tuple[int, ...]]:
        config, rank = self.config, self.config.markov_rank
        tensors: dict[str, tuple[int, ...]] = {}
        if rank:
            tensors["markov_head.markov_w1.weight"] = (self.target.vocab_size, rank)
        if config.refinements:
            for name in (f"candidate_selector.{role}_codebook" for role in ("predecessor", "successor")):
                stored = name if name in self.checkpoint else f"{name}.weight"
                tensors[stored] = (self.vocab_size, config.refinements.rank)
        if config.block_size and config.settings.get("enable_confidence_head", config.flag("confidence_head_alpha")):
            width = config.hidden_size + rank * config.flag("confidence_head_with_markov")
            tensors |= {"confidence_head.proj.weight": (1, width), "confidence_head.proj.bias": (1,)}
        return tensors

    def target_ids(self) -> torch.Tensor | None:
        """The target's id for each of the drafter's, or None if they are the same."""
        full = self.target.vocab_size
        if self.vocab_size == full:
            return None
        ids = self.checkpoint.read("d2t", (self.vocab_size,)).long() + torch.arange(self.vocab_size)
        if ids.min() < 0 or ids.max() >= full or not (ids.diff() > 0).all():
            raise self._misfit(f"has a d2t that does not map into a vocabulary of {full}")
        if "t2d" in self.checkpoint and not torch.equal(self.checkpoint.read("t2d", (full,)).nonzero().flatten(), ids):
            raise ModelError(f"drafter {self.name} has a d2t and a t2d that disagree; export it again")
        return ids

    def _misfit(self, fault: str) -> ModelError:
        return ModelError(f"drafter {self.name} {fault}; use a drafter made for this model")
