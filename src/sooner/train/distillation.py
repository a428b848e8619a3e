"""Tunes a whole draft model to choose as its target does."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from sooner.train.batches import Batch, count_anchors, load_batch
from sooner.train.cache import Entry
from sooner.train.lessons import mixed_precision
from sooner.train.optimiser import Optimiser
from sooner.train.recipe import Recipe
from sooner.train.tunable_model import TunableModel

SHARPNESS = 2.0
"""Both distributions are raised to this power. The top choices then count most, and equal ones still do best."""
RELATIVE_RATE = 2.5e-4
"""Of the typical weight, which differs tenfold between families."""
_PART_TOKENS = {"cpu": 768, "cuda": 4096}
"""With prompts and padding, since every row's activations are kept for every layer."""


class Distillation:
    checks = 6

    def __init__(self, draft: TunableModel, recipe: Recipe, vocab_size: int, device: torch.device) -> None:
        """`vocab_size` is the target's. Either vocabulary may be padded further than the other."""
        self._module, self._device = draft.module.to(device), device
        self._vocab_size = min(vocab_size, len(self._module.get_input_embeddings().weight))
        self.parameters: Mapping[str, torch.Tensor] = draft.parameters
        self.optimiser = Optimiser(self.parameters, uses_muon=False)
        sizes = [one.detach().square().mean().sqrt() for one in self.parameters.values() if one.ndim > 1]
        self.rate = recipe.learning_rate or RELATIVE_RATE * float(torch.stack(sizes).median())

    def learn(self, entries: Sequence[Entry], number: int, progress: float) -> torch.Tensor:
        loss = torch.zeros((), device=self._device)
        for part in self._parts(entries):
            share = self._total_loss(self._load(part)) / count_anchors(entries)
            share.backward()
            loss += share.detach()
        return loss

    def score(self, held_out: Sequence[Entry]) -> float:
        """The share of tokens at which both models' first choice is the same."""
        agreed = 0
        for batch in map(self._load, self._parts(held_out)):
            agreed += int((self._logits(batch).argmax(dim=1) == batch.label_ids[batch.anchors, 0]).sum())
        return agreed / count_anchors(held_out)

    def _parts(self, entries: Sequence[Entry]) -> Iterator[Sequence[Entry]]:
        """Texts of like length go together, so that little is padding."""
        part = list[Entry]()
        for entry in sorted(entries, key=lambda entry: entry.length):
            if part and (len(part) + 1) * entry.length > _PART_TOKENS[self._device.type]:
                yield part
                part = []
            part.append(entry)
        yield part

    def _total_loss(self, batch: Batch) -> torch.Tensor:
        """Cross-entropy against the soft labels, as far as they lie in the draft model's vocabulary."""
        ids, targets = batch.label_ids[batch.anchors], batch.label_probs[batch.anchors] ** SHARPNESS
        targets = targets / targets.sum(dim=1, keepdim=True) * (ids < self._vocab_size)
        log_probs = (SHARPNESS * self._logits(batch).float()).log_softmax(dim=1)
        return -(targets * log_probs.gather(1, ids.clamp(max=self._vocab_size - 1))).sum()

    def _load(self, part: Sequence[Entry]) -> Batch:
        return load_batch(part, count_anchors(part), "", self._device)

    def _logits(self, batch: Batch) -> torch.Tensor:
        """After each anchor. Padding follows the texts, where no causal model sees it, so it needs no mask."""
        tokens = batch.tokens.new_zeros(int(batch.texts[-1]) + 1, int(batch.positions.max()) + 1)
        tokens[batch.texts, batch.positions] = batch.tokens.clamp(max=self._vocab_size - 1)

        def keep_anchors(_: torch.nn.Module, inputs: Any) -> torch.Tensor:
            states: torch.Tensor = inputs[0]
            return states[batch.texts[batch.anchors], batch.positions[batch.anchors]][None]

        head = self._module.get_output_embeddings()
        with head.register_forward_pre_hook(keep_anchors), mixed_precision(self._device):
            logits: torch.Tensor = self._module(tokens, use_cache=False).logits
        return logits[0, :, : self._vocab_size]
