"""The learned drafters' forward passes, written once for every back end and for training."""

from dataclasses import dataclass

from sooner.backends.base import Matrix, Norm, Ops, Value
from sooner.models.decoder import run_layer
from sooner.models.learned.config import LearnedConfig


@dataclass(frozen=True)
class Passes:
    config: LearnedConfig
    matrices: dict[str, Matrix]
    norms: dict[str, Norm]
    feature_width: int

    def eagle_from_features(self, ops: Ops[Value]) -> list[Value]:
        """Takes the features before each token. Gives logits, and the states to recycle."""
        return self._eagle(ops, self._fuse_features(ops))

    def eagle_from_states(self, ops: Ops[Value]) -> list[Value]:
        return self._eagle(ops, ops.input(self.config.hidden_size))

    def cache_context(self, ops: Ops[Value]) -> list[Value]:
        """Takes each token's own features, for the blocks to attend to."""
        fused, rotations = self._fuse_features(ops), self._rotations(ops)
        for layer, prefix in enumerate(self.config.prefixes):
            kv = ops.linear(fused, self.matrices[f"{layer}.kv"], self.norms["hidden_norm"])
            ops.cache(kv, rotations, layer, self.norms[f"{prefix}.self_attn.k_norm"])
        return []

    def block(self, ops: Ops[Value]) -> list[Value]:
        """Gives logits, and the normed states."""
        matrices, norms = self.matrices, self.norms
        x, rotations = ops.embed(matrices["embedding"]), self._rotations(ops)
        if "scale" in matrices:
            x = ops.linear(x, matrices["scale"])
        for layer, (prefix, reach) in enumerate(zip(self.config.prefixes, self.config.reaches, strict=True)):
            x = run_layer(ops, matrices, norms, prefix, layer, x, rotations, reach)
        states = ops.join([(ops.select_outputs(x), norms["norm"])])
        return [ops.linear(states, matrices["head"]), states]

    def _eagle(self, ops: Ops[Value], x: Value) -> list[Value]:
        config, matrices, norms = self.config, self.matrices, self.norms
        first = config.prefixes[0]
        embedded, state_norm = ops.embed(matrices["embedding"]), norms[f"{first}.hidden_norm"]
        qkv = ops.linear(ops.join([(embedded, norms[f"{first}.input_layernorm"]), (x, state_norm)]), matrices["0.qkv"])
        if config.flag("norm_before_residual"):
            x = ops.join([(x, state_norm)])
        rotations = self._rotations(ops)
        for layer, (prefix, reach) in enumerate(zip(config.prefixes, config.reaches, strict=True)):
            x = run_layer(ops, matrices, norms, prefix, layer, x, rotations, reach, None if layer else qkv)
        x = ops.select_outputs(x)
        normed = ops.join([(x, norms["norm"])])
        return [ops.linear(normed, matrices["head"]), normed if config.flag("norm_output") else x]

    def _fuse_features(self, ops: Ops[Value]) -> Value:
        count = len(self.config.feature_layers)
        parts = [(ops.input(self.feature_width), self.norms.get(f"fc_norm.{part}")) for part in range(count)]
        return ops.linear(ops.join(parts), self.matrices["fc"], self.norms.get("input_norm"))

    def _rotations(self, ops: Ops[Value]) -> Value:
        return ops.rotations(self.config.rope.inverse_frequencies, self.config.rope.scale)
