"""The operations that mix a row with those before it: convolutions and the delta rule."""

import torch

from sooner.backends.base import Convolution, DeltaRule, DeltaShape
from sooner.backends.gpu import convolution, delta
from sooner.backends.gpu.recording import Activations, Recording

_WARPS_PER_PROGRAM = 4


class StateOps(Recording):
    def convolve(self, x: Activations, spec: Convolution) -> Activations:
        assert self.store.states
        result, out = self._value("rows", x.width)
        bias = torch.zeros(len(spec.weights)) if spec.bias is None else spec.bias
        spec = spec._replace(weights=self._floats(spec.weights.T), bias=self._floats(bias))
        source, place = x.buffer, self.store.states.places[spec.state]
        self._steps.append(lambda table, _: convolution.convolve(table, place, source.tensor, spec, out.tensor))
        return result

    def delta_rule(self, x: Activations, rates: Activations, spec: DeltaRule) -> Activations:
        assert self.store.states
        shape, place = self.store.states.shapes[spec.state], self.store.states.places[spec.state]
        assert isinstance(shape, DeltaShape)
        decay_rates, step_biases = self._floats(spec.decay_rates), self._floats(spec.step_biases)
        spec = spec._replace(decay_rates=decay_rates, step_biases=step_biases, norm=self._on_device(spec.norm))
        width = shape.value_heads * shape.value_dim
        (_held, heads), (result, out) = self._value("rows", width), self._value("rows", width, self.store.spec.dtype)
        source, own_rates, warps = x.buffer, rates.buffer, _WARPS_PER_PROGRAM * self._programs
        self._steps += [
            lambda table, _: delta.walk(
                table, warps, place, shape, source.tensor, own_rates.tensor, spec, heads.tensor
            ),
            lambda table, rows: delta.gate(table, rows, shape, heads.tensor, source.tensor, spec, out.tensor),
        ]
        return result
