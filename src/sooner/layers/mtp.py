"""The head for multi-token prediction that a model is trained with."""

from collections.abc import Sequence

from sooner.backends.base import Value
from sooner.layers.builder import Builder
from sooner.layers.forward import Forward
from sooner.layers.residual import Step


class MtpHead:
    """From a token and the normed state before it, it makes the normed state after it."""

    def __init__(self, b: Builder, layer: Sequence[Step]) -> None:
        self._token_norm, self._state_norm = b.norm("pre_fc_norm_embedding"), b.norm("pre_fc_norm_hidden")
        self._fc = b.matrix({"fc": b.hidden_size}, 2 * b.hidden_size)
        self._layer, self._norm = layer, b.norm("norm")

    def __call__(self, forward: Forward[Value], embedded: Value, states: Value) -> Value:
        """Gives the rows of the outputs."""
        ops = forward.ops
        x = ops.linear(ops.join([(embedded, self._token_norm), (states, self._state_norm)]), self._fc)
        for step in self._layer:
            x = step(forward, x if step.writes_cache or forward.is_narrowed else forward.narrow(x))
        return ops.join([(x if forward.is_narrowed else forward.narrow(x), self._norm)])
