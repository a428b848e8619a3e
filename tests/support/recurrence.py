"""One convolution or delta rule on any backend, and inputs for it."""

import torch

from sooner.backends.base import SIGMOID, SILU, Convolution, ConvolutionShape, DeltaRule, KvSpec, Norm, Segment
from sooner.cache.paging import StateUse
from support.decoders import noise

PAGES, SLOTS = range(8), 6


def widths(shape):
    """Of the inputs. A convolution's has columns that it must leave alone."""
    if isinstance(shape, ConvolutionShape):
        return [shape.channels + 5]
    return [2 * (shape.key_heads * shape.key_dim + shape.value_heads * shape.value_dim), 2 * shape.value_heads]


def inputs(shape, count, seed=0):
    return noise(count, sum(widths(shape)), seed=seed)


def text(slot, x, snapshots=()):
    return StateUse(slot, len(x), snapshots), range(-1, len(x) - 1), x


class RecurrentLayer:
    """The last of a store's layers, so that its state lies neither at the start of a slot nor of a trail's row."""

    def __init__(self, backend, shape, *, trail_rows, is_plain=False, twins_before=0, log10_slowest_decay=-3):
        layers = [ConvolutionShape(3, 2), *[shape] * twins_before, shape]

        def forward(ops):
            given, last = [ops.input(width) for width in widths(shape)], len(layers) - 1
            if isinstance(shape, ConvolutionShape):
                bias = None if is_plain else noise(shape.channels, seed=11)
                return [ops.convolve(*given, Convolution(last, noise(*shape, seed=12), bias, not is_plain))]
            decay_rates = torch.logspace(log10_slowest_decay, 1, shape.value_heads)
            norm, gate = Norm(noise(shape.value_dim, seed=13), 1e-4), SIGMOID if is_plain else SILU
            return [ops.delta_rule(*given, DeltaRule(last, decay_rates, noise(shape.value_heads, seed=14), norm, gate))]

        store = backend.kv_store([KvSpec(1, 1, 2, torch.float32)], layers)
        self._forward = backend.compile(forward, store)
        store.allocate(len(PAGES))  # On a GPU this captures the pass, before there is any state or trail.
        self.states, self._widths = store.states, widths(shape)
        self.states.allocate(SLOTS)
        self.states.reserve_trail(trail_rows)

    def run(self, *parts):
        """Each part is a use of a state, the parents of all its nodes, and the rows of the new ones."""
        segments = [Segment(PAGES, 0, [0] * len(x), parents, 0, state=use) for use, parents, x in parts]
        [out] = self._forward(segments, *torch.cat([x for _, _, x in parts]).split(self._widths, dim=1))
        return out.cpu().clone()

    def bits(self, slot):
        return torch.as_tensor(self.states._slots[slot]).cpu().numpy().tobytes()
