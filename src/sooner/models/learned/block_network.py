"""The network of DFlash, DFlash2 and DSpark, which guesses a whole block in one pass."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from sooner.backends.base import Backend, ForwardPass, MatrixSpec, Segment
from sooner.backends.memory import upload
from sooner.cache.pages import pages_for
from sooner.errors import ModelError
from sooner.models.learned.layout import LearnedLayout
from sooner.models.learned.network import Network, spread


class Blocks(NamedTuple):
    """A row for each slot."""

    logits: torch.Tensor
    states: torch.Tensor
    """Normed. For DFlash2, as its selector sees them."""
    candidates: torch.Tensor | None = None
    """For DFlash2, the only tokens that the logits are of."""


class BlockNetwork(Network):
    """The cache holds keys and values of the target's features alone. A block is the newest token, then masks."""

    def _compile(self, layout: LearnedLayout, backend: Backend) -> None:
        config, settings = self.config, self.config.settings
        self._mask: Any = settings.get("mask_token_id")
        if type(self._mask) is not int or not 0 <= self._mask < self.vocab_size:
            raise ModelError(f"drafter {layout.name} has the mask_token_id {self._mask!r}; set one of the model's ids")
        self.depth = config.block_depth
        if (scale := settings.get("input_embedding_scale", 1)) != 1:
            spec = MatrixSpec(config.hidden_size, config.hidden_size, torch.float32)
            self._matrices["scale"] = backend.load_matrix(spec, [scale * torch.eye(config.hidden_size)], None)
        self.cache_context = backend.compile(self._passes.cache_context, self.kv)
        self._block = backend.compile(self._passes.block, self.kv)

        tensors = {name: layout.checkpoint.read(name, shape).to(self.device) for name, shape in layout.tensors.items()}
        self._previous = tensors.get("markov_head.markov_w1.weight")
        self._codebooks = [tensors[name] for name in tensors if "codebook" in name]
        self._confidence = [tensors[name].float().flatten() for name in tensors if name.startswith("confidence")]
        self._products: dict[str, ForwardPass] = {
            name: self._product(layout, backend, name)
            for name in ("markov", "gate", "selector")
            if name in self._matrices
        }
        self.is_conditional = bool(self._products or self._confidence)
        """Whether a slot's guesses depend on the token before it."""

    def guess(self, places: Sequence[tuple[Sequence[int], int, int]]) -> Blocks:
        """`depth` rows for each (pages, position of the newest token, that token)."""
        size = self.config.block_size
        logits, states = self._block(
            [
                Segment.chain(pages, start, [token, *[self._mask] * (size - 1)], self.depth)
                for pages, start, token in places
            ]
        )
        if multiplier := self.config.settings.get("output_multiplier"):
            logits *= multiplier
        if (cap := self.config.settings.get("final_logit_softcapping", 0)) > 0:
            logits = _by_row(torch.tanh, logits / cap) * cap
        if shape := self.config.refinements:
            best = logits.topk(shape.candidates)
            return Blocks(best.values, self._multiply("selector", states), best.indices)
        return Blocks(logits, states)

    def logits_after(self, blocks: Blocks, rows: torch.Tensor, previous: Sequence[int]) -> torch.Tensor:
        """Over the target's vocabulary, for these rows of the blocks, given the token before each."""
        logits, states = blocks.logits[rows], blocks.states[rows]
        if blocks.candidates is not None:
            (before, after), tokens = self._codebooks, blocks.candidates[rows]
            context = before[self._reveal(previous)] * states
            return spread(logits + (after[tokens] * context[:, None]).sum(2), tokens, self.vocab_size)
        if self._previous is not None:
            embedded = self._embed_previous(previous)
            if "gate" in self._products:
                embedded *= _by_row(torch.sigmoid, self._multiply("gate", torch.cat([states, embedded], dim=1)))
            logits += self._multiply("markov", embedded)
        return self.widen(logits)

    def confidences(self, states: torch.Tensor, previous: Sequence[int]) -> torch.Tensor | None:
        """The log-odds that each slot's first guess passes, if the guesses before it did."""
        if not self._confidence:
            return None
        weight, bias = self._confidence
        if len(weight) > states.shape[1]:
            states = torch.cat([states, self._embed_previous(previous)], dim=1)
        return (states * weight).sum(dim=1) + bias

    def _embed_previous(self, previous: Sequence[int]) -> torch.Tensor:
        assert self._previous is not None
        return self._previous[self._reveal(previous)].float()

    def _reveal(self, previous: Sequence[int]) -> torch.Tensor:
        tokens = upload(previous, self.device)
        if self._guesses is None:
            return tokens
        return torch.where(tokens < 0, self._guesses[(-1 - tokens).clamp(min=0)], tokens)

    def _product(self, layout: LearnedLayout, backend: Backend, name: str) -> ForwardPass:
        """Every row is an output, but a GPU keeps far less room for those than for a prompt's rows."""
        width, matrix = layout.outline.matrices[name].inputs, self._matrices[name]
        return backend.compile(lambda ops: [ops.linear(ops.select_outputs(ops.input(width)), matrix)], self.kv)

    def _multiply(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        # The segment only counts the rows: nothing is cached.
        segment = Segment.chain([0] * pages_for(len(rows)), 0, [0] * len(rows), len(rows))
        return self._products[name]([segment], rows)[0]


def _by_row(function: Callable[[torch.Tensor], torch.Tensor], rows: torch.Tensor) -> torch.Tensor:
    """On a CPU, an element is rounded by its place in the vector, and so by the batch."""
    return torch.stack([function(row) for row in rows]) if rows.is_cpu else function(rows)
