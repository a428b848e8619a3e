"""The heads for multi-token prediction that models are trained with."""

from collections.abc import Sequence
from typing import Protocol

from sooner.backends.base import Value
from sooner.layers.builder import Builder
from sooner.layers.forward import Forward
from sooner.layers.residual import Step
from sooner.layers.streams import StreamMixer, Streams, stream_norm


class Mtp(Protocol):
    def __call__(self, forward: Forward[Value], embedded: Value, states: Value) -> tuple[Value, Value]:
        """From a token and the state before it: what the model's head reads, and the state after it.

        Both have the rows of the outputs.
        """


class MtpHead:
    """Its states are normed."""

    def __init__(self, b: Builder, layer: Sequence[Step]) -> None:
        self._token_norm, self._state_norm = b.norm("pre_fc_norm_embedding"), b.norm("pre_fc_norm_hidden")
        self._fc = b.matrix({"fc": b.hidden_size}, 2 * b.hidden_size)
        self._layer, self._norm = layer, b.norm("norm")

    def __call__(self, forward: Forward[Value], embedded: Value, states: Value) -> tuple[Value, Value]:
        ops = forward.ops
        x = ops.linear(ops.join([(embedded, self._token_norm), (states, self._state_norm)]), self._fc)
        normed = ops.join([(_outputs_of(self._layer, forward, x), self._norm)])
        return normed, normed


class StreamsMtpHead:
    """Its states are the residual streams, before they are mixed."""

    def __init__(self, b: Builder, shape: Streams, layer: Sequence[Step]) -> None:
        self._token_norm = b.norm("pre_fc_norm_embedding")
        self._state_norm = stream_norm(b, "pre_fc_norm_hidden", shape.streams)
        self._from_token, self._from_state = (b.matrix({name: b.hidden_size}) for name in ("fc_embedding", "fc_hidden"))
        self._layer, self._mixer, self._width = layer, StreamMixer(b / "hyper_connection_mixer", shape), b.hidden_size

    def __call__(self, forward: Forward[Value], embedded: Value, states: Value) -> tuple[Value, Value]:
        ops, streams = forward.ops, self._mixer.streams
        normed = ops.norm_streams(states, streams, self._state_norm)
        each = (ops.columns(normed, stream * self._width, self._width) for stream in range(streams))
        x = ops.join([(ops.linear(stream, self._from_state), None) for stream in each])
        x = ops.add(x, ops.repeat(ops.linear(embedded, self._from_token, self._token_norm), streams))
        x = _outputs_of(self._layer, forward, x)
        return self._mixer(forward, x), x


def _outputs_of(layer: Sequence[Step], forward: Forward[Value], x: Value) -> Value:
    for step in layer:
        x = step(forward, x if step.writes_cache or forward.is_narrowed else forward.narrow(x))
    return x if forward.is_narrowed else forward.narrow(x)
