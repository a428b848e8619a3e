"""The frame that every family shares: an embedding, layers along a residual stream, a norm and a head."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal

from sooner.backends.base import Value
from sooner.layers.builder import Builder
from sooner.layers.embedding import Embedding
from sooner.layers.forward import Forward
from sooner.layers.mtp import Mtp
from sooner.layers.residual import Scale, Step
from sooner.layers.streams import StreamMixer, Streams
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
        mtp: Callable[[Builder], Mtp] | None = None,
        streams: Streams | None = None,
    ) -> None:
        """`mtp` builds the head that the family's checkpoints may hold for drafting."""
        self.mtp, self._width = mtp, c.hidden_size
        is_tied = c.flag("tie_word_embeddings")
        role: Literal["head", "table"] = "head" if is_tied else "table"
        self.embedding = Embedding(b, EMBEDDING, c.vocab_size, factor=embedding_factor, role=role)
        self._layers = [layer(c.of_layer(at), b / f"model.layers.{at}", at) for at in range(c.num_layers)]
        self._mixer = streams and StreamMixer(b / "model.hyper_connection_mixer", streams)
        self.norm = None if streams else b.norm("model.norm")
        self.mtp_feature = c.num_layers + bool(streams)
        """The hidden state that its MTP head goes on from."""
        self.head = self.embedding.table if is_tied else Embedding(b, HEAD, c.vocab_size, role="head").table
        self.logit_factor, self._logit_cap, self._after_embedding = logit_factor, logit_cap, after_embedding

    def feature_width(self, layer: int) -> int:
        return self._width * (self._mixer.streams if self._mixer and layer > len(self._layers) else 1)

    def __call__(
        self, forward: Forward[Value], feature_layers: Collection[int] = (), *, gives_final: bool = False
    ) -> list[Value]:
        """The logits, then these hidden states, numbered as in transformers, then the last for the outputs alone.

        Of several streams, a layer's state is their mean. One more state, after the last, is the streams themselves.
        """
        ops, mixer, features = forward.ops, self._mixer, []
        x = self.embedding(forward)
        if self._after_embedding:
            self._after_embedding(forward, x)
        x = ops.repeat(x, mixer.streams) if mixer else x
        unwritten = sum(step.writes_cache for steps in self._layers for step in steps)
        for number, steps in enumerate(self._layers):
            if number in feature_layers:
                features.append(
                    ops.sum_streams(x, mixer.streams, 1 / mixer.streams) if mixer else ops.join([(x, None)])
                )
            for step in steps:
                # What comes after the last cache changes a row's logits alone, and most of a prompt needs none.
                if not unwritten and len(features) == len(feature_layers) and forward.may_narrow_early:
                    x = forward.narrow(x)
                x = step(forward, x)
                unwritten -= step.writes_cache
        if len(self._layers) in feature_layers:
            features.append(mixer(forward, x) if mixer else ops.join([(x, self.norm)]))
        if len(self._layers) + 1 in feature_layers:
            features.append(x)
        x = x if forward.is_narrowed else forward.narrow(x)
        x = mixer(forward, x) if mixer else x
        if gives_final:
            features.append(ops.join([(x, self.norm)]))
        logits = Scale(self.logit_factor)(forward, ops.linear(x, self.head, self.norm))
        return [ops.cap(logits, self._logit_cap) if self._logit_cap else logits, *features]
