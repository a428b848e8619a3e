"""The frame that every family shares: an embedding, layers along a residual stream, a norm and a head."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal

from sooner.backends.base import Value
from sooner.layers.builder import Builder
from sooner.layers.embedding import Embedding
from sooner.layers.forward import Forward
from sooner.layers.mtp import MtpHead
from sooner.layers.residual import Scale, Step
from sooner.models.config import Config

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"

LayerMaker = Callable[[Config, Builder, int], Sequence[Step]]
"""Gets a layer's own configuration and builder, and its number."""


class Transformer:
    def __init__(
        self,
        c: Config,
        b: Builder,
        layer: LayerMaker,
        *,
        embedding_factor: float = 1.0,
        after_embedding: Callable[[Forward[Any], Any], None] | None = None,
        logit_factor: float = 1.0,
        logit_cap: float | None = None,
        mtp: Callable[[Builder], MtpHead] | None = None,
    ) -> None:
        """`mtp` builds the head that the family's checkpoints may hold for drafting."""
        self.mtp = mtp
        is_tied = c.flag("tie_word_embeddings")
        role: Literal["head", "table"] = "head" if is_tied else "table"
        self.embedding = Embedding(b, EMBEDDING, c.vocab_size, factor=embedding_factor, role=role)
        self._layers = [layer(c.of_layer(at), b / f"model.layers.{at}", at) for at in range(c.num_layers)]
        self.norm = b.norm("model.norm")
        self.head = self.embedding.table if is_tied else Embedding(b, HEAD, c.vocab_size, role="head").table
        self.logit_factor, self._logit_cap, self._after_embedding = logit_factor, logit_cap, after_embedding

    def __call__(self, forward: Forward[Value], feature_layers: Collection[int] = ()) -> list[Value]:
        """The logits, then these hidden states, numbered as in transformers."""
        ops, features = forward.ops, []
        x = self.embedding(forward)
        if self._after_embedding:
            self._after_embedding(forward, x)
        unwritten = sum(step.writes_cache for steps in self._layers for step in steps)
        for number, steps in enumerate(self._layers):
            if number in feature_layers:
                features.append(ops.join([(x, None)]))
            for step in steps:
                # What comes after the last cache changes a row's logits alone, and most of a prompt needs none.
                if not unwritten and len(features) == len(feature_layers) and forward.may_narrow_early:
                    x = forward.narrow(x)
                x = step(forward, x)
                unwritten -= step.writes_cache
        if len(self._layers) in feature_layers:
            features.append(ops.join([(x, self.norm)]))
        logits = ops.linear(x if forward.is_narrowed else forward.narrow(x), self.head, self.norm)
        logits = Scale(self.logit_factor)(forward, logits)
        return [ops.cap(logits, self._logit_cap) if self._logit_cap else logits, *features]
