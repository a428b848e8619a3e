"""The row-wise operations against `reference`, and against themselves in another batch."""

import pytest
import torch

from sooner.backends.base import GELU, PRODUCT, SIGMOID, SILU, Gate, KvSpec, Norm, Rope, Segment
from sooner.backends.reference import ReferenceBackend
from support.decoders import noise, relative_error

ROWS, STREAMS = 36, 3


def operations(width):
    norm, clamped = Norm(1 + noise(width, seed=3) / 3, 0.1), Gate("clamped_silu", 1.7, 0.8)
    return {
        "join": lambda ops, x, y: ops.join([(x, norm), (y, None), (y, norm)]),
        "columns": lambda ops, x, y: ops.columns(x, 7, width - 9),
        "add": lambda ops, x, y: ops.add(x, y),
        "add normed": lambda ops, x, y: ops.add(x, y, norm, 0.3),
        "add itself": lambda ops, x, y: ops.add(x, x, norm),
        "scale": lambda ops, x, y: ops.scale(x, 3),
        "cap": lambda ops, x, y: ops.cap(x, 2),
        **{
            gate.activation: lambda ops, x, y, gate=gate: ops.multiply(x, y, gate)
            for gate in (SILU, GELU, SIGMOID, PRODUCT, clamped)
        },
        "gate itself": lambda ops, x, y: ops.multiply(x, x, SIGMOID),
        "weigh": lambda ops, x, y: ops.weigh(x, ops.columns(y, 1, STREAMS)),
        "repeat": lambda ops, x, y: ops.repeat(x, 2),
        "norm_streams": lambda ops, x, y: ops.norm_streams(x, STREAMS, norm),
        "sum_streams": lambda ops, x, y: ops.sum_streams(x, STREAMS, 0.7),
        "compare_streams": lambda ops, x, y: ops.compare_streams(x, y, STREAMS),
        "convolve_blocks": lambda ops, x, y: ops.convolve_blocks(x, ops.columns(y, 0, 9), noise(3, width, seed=4), 4),
        "outputs": lambda ops, x, y: ops.add(ops.select_outputs(x), ops.select_outputs(y), norm),
    }


def compile_pass(backend, forward):
    store = backend.kv_store([KvSpec(1, 1, 16, torch.float16)])
    store.allocate(8)
    return backend.compile(forward, store)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", operations(3))
def test_an_operation(backend, device, name, dtype):
    width = 4200 if device.type == "cuda" else 300  # More than one program takes, and not whole tiles.
    inputs, operation = [noise(ROWS, width, seed=seed).half().float() for seed in (1, 2)], operations(width)[name]

    def run(backend, rows, outputs, *held_in):
        def forward(ops):
            return [operation(ops, *(ops.join([(ops.input(width), None)], *held_in) for _ in inputs))]

        segment = Segment.chain(range(8), 0, [0] * rows, outputs)
        return compile_pass(backend, forward)([segment], *(one[-rows:] for one in inputs))[0]

    ours = run(backend, ROWS, 5, dtype)
    assert relative_error(ours.cpu(), run(ReferenceBackend(), ROWS, 5)) < 2e-5
    assert torch.equal(run(backend, 4, 4, dtype), ours[-4:])
    whole_buffer = ours._base
    assert whole_buffer.count_nonzero() == ours.count_nonzero(), "products read the padding"


def test_rotations_follow_the_position_the_shift_and_the_length_of_the_text(backend):
    rope = Rope((1.0, 0.3, 0.01), 1.2, 50, (0.5, 0.1, 0.002), shift=-3)
    segments = [Segment(range(8), 100, [0] * 4, [-1, 0, 0, 2], 0, is_long=True), Segment.chain([0], 0, [0] * 5, 0)]
    ours, expected = (
        compile_pass(one, lambda ops: [ops.rotations(rope)])(segments)[0].cpu() for one in (backend, ReferenceBackend())
    )
    assert relative_error(ours, expected) < 1e-5
