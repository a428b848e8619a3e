"""Several residual streams side by side, in place of one stream and its norms."""

from typing import NamedTuple

from sooner.backends.base import SIGMOID, Norm, Value
from sooner.layers.builder import Builder
from sooner.layers.forward import Forward
from sooner.layers.residual import Branch


class Streams(NamedTuple):
    streams: int
    rank: int
    """Of the gate that mixes them."""


def stream_norm(b: Builder, name: str, streams: int, factor: float = 1.0) -> Norm:
    norm = b.norm(name, streams * b.hidden_size)
    return norm._replace(weight=norm.weight * factor)


class StreamMixer:
    """With n the normed streams over their count: the sum of the streams of n * sigmoid(up(silu(down(n))))."""

    def __init__(self, b: Builder, shape: Streams) -> None:
        self.streams, width = shape.streams, shape.streams * b.hidden_size
        self._norm = stream_norm(b, "hc_norm", shape.streams, 1 / shape.streams)
        self._down = b.matrix({"input_mix_weight_down": shape.rank}, width)
        self._up = b.matrix({"input_mix_weight_up": width}, shape.rank)

    def __call__(self, forward: Forward[Value], x: Value) -> Value:
        return self.mix(forward, self.normalise(forward, x))

    def normalise(self, forward: Forward[Value], x: Value) -> Value:
        return forward.ops.norm_streams(x, self.streams, self._norm)

    def mix(self, forward: Forward[Value], normed: Value) -> Value:
        ops = forward.ops
        inner = ops.linear(normed, self._down)
        scores = ops.linear(ops.multiply(inner, inner, SIGMOID), self._up)
        return ops.sum_streams(ops.multiply(scores, normed, SIGMOID), self.streams)


class StreamResidual:
    """The branch reads a mix of the streams, and each takes its result times a gate from 0 to 2."""

    def __init__(self, b: Builder, shape: Streams, branch: Branch) -> None:
        self._mixer, self._branch, self.writes_cache = StreamMixer(b, shape), branch, branch.writes_cache
        self._gates = b.matrix({"block_inject_weight": shape.streams}, shape.streams * b.hidden_size, role="router")

    def __call__(self, forward: Forward[Value], x: Value) -> Value:
        ops, normed = forward.ops, self._mixer.normalise(forward, x)
        results = ops.repeat(self._branch(forward, self._mixer.mix(forward, normed), None), self._mixer.streams)
        return ops.add(x, ops.weigh(results, ops.linear(normed, self._gates)), factor=2.0)
