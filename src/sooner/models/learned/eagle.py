"""EAGLE-3's network."""

from sooner.backends.base import Backend, Ops, Value
from sooner.models.decoder import run_layer
from sooner.models.learned.layout import LearnedLayout
from sooner.models.learned.network import Network


class EagleNetwork(Network):
    """A row pairs a token with the state before it, and predicts the token after it.

    It lies in its token's slot, one later than in the paper. RoPE does not mind the shift, and a page then depends on
    its own tokens alone, so requests can share it. Both passes give logits and the states to recycle.
    """

    def _compile(self, layout: LearnedLayout, backend: Backend) -> None:
        self.from_features = backend.compile(lambda ops: self._run(ops, self._fuse_features(ops)), self.kv)
        self.from_states = backend.compile(lambda ops: self._run(ops, ops.input(self.config.hidden_size)), self.kv)

    def _run(self, ops: Ops[Value], x: Value) -> list[Value]:
        config, matrices, norms = self.config, self._matrices, self._norms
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
