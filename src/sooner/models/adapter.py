"""Any causal language model of transformers, behind the engine's model interface."""

import inspect
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import DummyLayer, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from sooner.backends.base import Segment
from sooner.cache.pages import PAGE_TOKENS
from sooner.errors import ModelError, one_line
from sooner.models.base import KeptPath, Model
from sooner.tree import ROOT, DraftTree

UNSTATED_CONTEXT = 32_768
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len")
_WINDOW_NAMES = ("sliding_window", "attention_chunk_size")


class _Abilities(NamedTuple):
    vocab_size: int
    token_bytes: int
    can_roll_back: bool
    takes_trees: bool


_PROBED: "weakref.WeakKeyDictionary[torch.nn.Module, dict[Any, _Abilities]]" = weakref.WeakKeyDictionary()
"""For each state of a model, since its owner may resize or convert it between engines."""


@dataclass
class _Sequence:
    pages: Sequence[int]
    """Held, so that its id stays its own."""
    cache: Any = None
    tokens: list[int] = field(default_factory=list)
    """All tokens so far, where the model cannot roll back."""


class TransformersModel(Model):
    """Runs one request at a time, each with a cache of its own. The pages only count their memory."""

    shares_prefixes = False

    def __init__(self, module: Any) -> None:
        self._module = module
        self._parameters = inspect.signature(module.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._parameters), None)
        self._sequences: dict[int, _Sequence] = {}
        config = module.config.get_text_config(decoder=True)
        probed = _PROBED.setdefault(module, {})
        state = (getattr(config, "vocab_size", None), module.dtype, config._attn_implementation)
        abilities = probed[state] = probed.get(state) or self._probe()
        self.vocab_size, self.can_roll_back = abilities.vocab_size, abilities.can_roll_back
        self.page_bytes = max(abilities.token_bytes, 1) * PAGE_TOKENS
        self.max_positions = _context_length(config)
        # A ready-made mask replaces the model's own, and with it any window.
        # GPT-Neo adds a mask that counts slots, not positions, and so cuts off a wide tree's view of the text.
        takes_trees = abilities.takes_trees and not hasattr(config, "window_size")
        self.branches_below = min(_sizes(config, _WINDOW_NAMES), default=sys.maxsize) if takes_trees else 0

    def allocate(self, pages: int, window_pages: int = 0) -> None:
        """The caches grow as they are needed."""

    def forward(self, segments: Sequence[Segment]) -> torch.Tensor:
        run = self._run_tree if self.can_roll_back else self._run_onward
        with self._inferring():
            rows = [run(self._sequences.setdefault(id(one.pages), _Sequence(one.pages)), one) for one in segments]
        wanted = [logits for logits in rows if logits is not None]
        return torch.cat(wanted).to("cpu", torch.float32) if wanted else torch.empty(0, self.vocab_size)

    def keep(self, paths: Sequence[KeptPath]) -> None:
        for pages, start, nodes, *_ in paths:
            if nodes and nodes[-1] != len(nodes) - 1:
                sources = [start + node for node in nodes]
                with torch.no_grad():
                    for states in _tensors(self._sequences[id(pages)].cache):
                        states[..., start : start + len(nodes), :] = states[..., sources, :]

    def free(self, pages: Sequence[int]) -> None:
        self._sequences.pop(id(pages), None)

    def _run_tree(self, sequence: _Sequence, segment: Segment) -> torch.Tensor | None:
        _, start, tokens, parents, outputs = segment[:5]
        earlier = len(parents) - len(tokens)
        if sequence.cache is None:
            # Without the configuration every layer keeps all its keys, so that even one with a window can roll back.
            sequence.cache = DynamicCache()
        for layer in sequence.cache.layers:
            layer.crop(min(start + earlier - layer.get_seq_length(), 0))
        inputs = {}
        if any(parent != node - 1 for node, parent in enumerate(parents)):
            inputs = self._tree_inputs(start, parents, earlier)
        logits, _ = self._call(tokens, sequence.cache, outputs, **inputs)
        return logits

    def _tree_inputs(self, start: int, parents: Sequence[int], earlier: int) -> dict[str, torch.Tensor]:
        sees = torch.eye(len(parents), dtype=torch.bool).numpy()
        for node, parent in enumerate(parents):
            if parent != ROOT:
                sees[node] |= sees[parent]
        dtype, device = self._module.dtype, self._module.device
        mask = torch.zeros(1, 1, len(parents) - earlier, start + len(parents), dtype=dtype)
        mask[..., start:].masked_fill_(torch.from_numpy(~sees[earlier:]), torch.finfo(dtype).min)
        positions = torch.tensor([DraftTree(parents=list(parents)).depths()[earlier:]]) + (start - 1)
        return {"attention_mask": mask.to(device), "position_ids": positions.to(device)}

    def _run_onward(self, sequence: _Sequence, segment: Segment) -> torch.Tensor | None:
        """Recurrent layers may take several tokens only from an empty state, so a prompt's chunks wait for its last."""
        sequence.tokens += segment.tokens
        if not segment.outputs:
            return None
        rows, end = [], len(sequence.tokens)
        edges = [0, end] if sequence.cache is None else range(end - len(segment.tokens), end + 1)
        for start, stop in pairwise(edges):
            inputs = {}
            if "position_ids" in self._parameters:  # Some hybrid models do not count them from their cache.
                inputs["position_ids"] = torch.arange(start, stop, device=self._module.device)[None]
            tokens, outputs = sequence.tokens[start:stop], min(segment.outputs, stop - start)
            logits, sequence.cache = self._call(tokens, sequence.cache, outputs, **inputs)
            rows.append(logits)
        return torch.cat([row for row in rows if row is not None])[-segment.outputs :]

    def _call(self, tokens: Sequence[int], cache: Any, outputs: int, **inputs: Any) -> tuple[torch.Tensor | None, Any]:
        if self._cache_name:
            inputs |= {self._cache_name: cache, "use_cache": True}
        if "logits_to_keep" in self._parameters:
            inputs["logits_to_keep"] = max(outputs, 1)
        result = self._module(input_ids=torch.tensor([tokens], device=self._module.device), **inputs)
        return result.logits[0, -outputs:] if outputs else None, getattr(result, self._cache_name or "cache", None)

    @contextmanager
    def _inferring(self) -> Iterator[None]:
        """Without dropout, and leaving the caller's model as it was."""
        training = [part for part in self._module.modules() if part.training] if self._module.training else []
        try:
            for part in training:
                part.training = False
            with torch.no_grad():
                yield
        finally:
            for part in training:
                part.training = True

    def _probe(self) -> _Abilities:
        """Configurations do not say reliably what a model honours, so it is tried on a few tokens."""
        with self._inferring():
            try:
                vocab_size = self._module.get_input_embeddings().weight.shape[0]
                text = [(7 + 11 * place) % vocab_size for place in range(6)]
                expected, own_cache = self._call(text, None, 2)
                assert expected is not None
            except Exception as error:
                name = type(self._module).__name__
                raise ModelError(f"{name} does not run on text alone ({one_line(error)}); use another model") from error
            junk = [(3 + 5 * place) % vocab_size for place in range(9)]
            # Rejected guesses come first. In the tree, they stand between the true tokens.
            chain = [(0, text[:3] + junk, range(-1, 11), 0), (3, text[3:], range(-1, 2), 2)]
            tree = [(0, text[:3], range(-1, 2), 0), (3, [text[3], *junk, *text[4:]], [-1, *[0] * 10, 10], 2)]
            layers = getattr(own_cache, "layers", [None])
            # A DummyLayer stands for one that reads an earlier layer's keys and values.
            is_plain = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer, DummyLayer) for layer in layers)
            can_roll_back = (
                is_plain and not getattr(self._module, "_is_stateful", False) and self._gives(expected, chain)
            )
            takes_trees = can_roll_back and "position_ids" in self._parameters and self._gives(expected, tree)
        token_bytes = sum(states.nbytes // states.shape[-2] for states in _tensors(own_cache))
        return _Abilities(expected.shape[1], token_bytes, can_roll_back, takes_trees)

    def _gives(self, expected: torch.Tensor, passes: Sequence[tuple[int, list[int], Sequence[int], int]]) -> bool:
        sequence = _Sequence([])
        try:
            *_, logits = [self._run_tree(sequence, Segment([], *arguments)) for arguments in passes]
        except Exception:
            return False
        assert logits is not None
        tolerance = 1e-4 if torch.finfo(self._module.dtype).bits >= 32 else 4e-2
        # Some models' logits share a large offset, whose rounding is allowed for, but which must not hide a fault.
        spread, offset = expected.float().std(dim=-1).mean(), expected.float().abs().mean()
        allowed = tolerance * spread + torch.finfo(expected.dtype).eps * offset
        return bool((logits.float() - expected.float()).abs().mean() <= allowed)


def _context_length(config: Any) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # Past this its frequencies change, which spoils all the cached keys.
        return int(rope["original_max_position_embeddings"])
    return next(_sizes(config, _CONTEXT_NAMES), UNSTATED_CONTEXT)


def _sizes(config: Any, names: Sequence[str]) -> Iterator[int]:
    return (size for name in names if isinstance(size := getattr(config, name, None), int) and size > 0)


def _tensors(cache: Any) -> list[torch.Tensor]:
    states = (getattr(layer, name, None) for layer in getattr(cache, "layers", ()) for name in ("keys", "values"))
    return [tensor for tensor in states if isinstance(tensor, torch.Tensor) and tensor.ndim == 4 and tensor.numel()]
