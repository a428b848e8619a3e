"""The head for multi-token prediction in a model's own checkpoint, as a drafter's network."""

from dataclasses import replace

import torch

from sooner.backends.base import Backend, Ops, Value
from sooner.layers.builder import Builder
from sooner.layers.forward import Forward
from sooner.layers.mtp import Mtp
from sooner.models.decoder import Decoder
from sooner.models.footprint import extra_bytes
from sooner.models.layout import DecoderLayout
from sooner.weights.reader import Loader
from sooner.weights.wanted import Inventory, Supplier


def has_mtp(target: DecoderLayout) -> bool:
    return target.network.mtp is not None and "mtp.pre_fc_norm_hidden.weight" in target.reader


class MtpLayout:
    def __init__(self, target: DecoderLayout, weights: str) -> None:
        self.target, self.weights, self.reader = target, weights, target.reader.with_format(weights)
        _, builder = self.build(inventory := Inventory())
        target.checkpoint.require(self.reader.shapes(inventory))
        self.caches = [replace(cache, dtype=self.reader.kv_type(inventory.matrices[0])) for cache in builder.caches]
        head = self.reader.spec(replace(target.head, role="body"))
        self.copies_head = head.bytes < target.reader.spec(target.head).bytes
        """Reading the head is most of a guess's time, so a smaller copy pays."""
        self._specs = [*map(self.reader.spec, inventory.matrices), *[head] * self.copies_head]
        self.bytes = sum(spec.bytes for spec in self._specs)

    def bytes_on(self, device: torch.device) -> int:
        return self.bytes + extra_bytes(device, self._specs, self.target.config.vocab_size)

    def build(self, supplier: Supplier) -> tuple[Mtp, Builder]:
        config, mtp = self.target.config, self.target.network.mtp
        assert mtp
        builder = Builder(supplier, config.hidden_size, config.norm_eps, first_position=1)
        return mtp(builder), builder


class MtpNetwork:
    """It has `EagleNetwork`'s passes and slots, and takes the model's last hidden state for its features."""

    kind = "MTP"
    token_ids = ()

    def __init__(self, layout: MtpLayout, target: Decoder, backend: Backend) -> None:
        whole = layout.target
        self.feature_layers = (whole.network.mtp_feature,)
        self.kv, self.features = backend.kv_store(layout.caches), target.share_features(self.feature_layers)
        mtp, _ = layout.build(Loader(layout.reader, backend))
        embedding = whole.reader.load(whole.embedding, backend) if target.embedding is None else target.embedding
        head = whole.copy_head(layout.weights, backend) if layout.copies_head or target.head is None else target.head
        width = whole.network.feature_width(*self.feature_layers)

        def run(ops: Ops[Value]) -> list[Value]:
            mixed, states = mtp(Forward(ops), ops.embed(embedding), ops.input(width))
            return [ops.linear(mixed, head), states]

        self.from_features = self.from_states = backend.compile(run, self.kv)

    def widen(self, logits: torch.Tensor) -> torch.Tensor:
        return logits
