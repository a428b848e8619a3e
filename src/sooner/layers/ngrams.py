"""Rows of a table for the last few tokens, gated into the residual streams."""

import math

import torch

from sooner.backends.base import Convolution, ConvolutionShape, Value
from sooner.layers.builder import Builder
from sooner.layers.forward import Forward
from sooner.layers.streams import stream_norm
from sooner.weights.wanted import WantedNgrams


class NgramInput:
    """The table is too large to load, so its rows are an input of the pass. Every rank has the whole layer."""

    writes_cache = True

    def __init__(self, b: Builder, table: WantedNgrams, streams: int, taps: int) -> None:
        b.ngram_tables.append(table._replace(name=b.prefix + table.name))
        self._streams, self._width, channels = streams, table.width, streams * b.hidden_size
        self._keys = b.matrix({"key_proj": channels}, table.width)
        self._value = b.matrix({"value_proj": b.hidden_size}, table.width)
        self._key_norm = stream_norm(b, "norm_key", streams, 1 / math.sqrt(b.hidden_size))
        self._query_norm, self._value_norm = (stream_norm(b, name, streams) for name in ("norm_query", "norm_conv"))
        weights = torch.zeros(channels, (taps - 1) * table.longest + 1)  # Its taps lie an n-gram apart.
        weights[:, :: table.longest] = b.tensor("conv1d.weight", channels, 1, taps)[:, 0]
        self._convolution = Convolution(b.state(ConvolutionShape(*weights.shape)), weights, activates=True)

    def __call__(self, forward: Forward[Value], x: Value) -> Value:
        ops, streams = forward.ops, self._streams
        rows = ops.input(self._width)
        keys = ops.norm_streams(ops.linear(rows, self._keys), streams, self._key_norm)
        scores = ops.compare_streams(keys, ops.norm_streams(x, streams, self._query_norm), streams)
        values = ops.weigh(ops.repeat(ops.linear(rows, self._value), streams), scores)
        convolved = ops.convolve(ops.norm_streams(values, streams, self._value_norm), self._convolution)
        return ops.add(x, ops.add(values, convolved))
