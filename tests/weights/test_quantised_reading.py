"""What the reader makes of quantised tensors, whatever file they come from."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from sooner.backends.base import SILU, KvSpec
from sooner.backends.blocks import Blocks, dequantised
from sooner.backends.cpu import CpuBackend
from sooner.backends.reference import ReferenceBackend
from sooner.weights.checkpoint import Checkpoint
from sooner.weights.reader import WeightReader
from sooner.weights.wanted import Part, WantedMatrix
from support.blocks import random_blocks
from support.decoders import chain, relative_error

INPUTS = 512


class Held(Checkpoint):
    """Each tensor is given as a type and a number of rows, and comes in runs of seven."""

    names = ()

    def __init__(self, tensors):
        super().__init__(Path())
        self.names = {
            name: random_blocks(kind, rows, INPUTS, seed)[0]
            if isinstance(kind, str)
            else torch.ones(rows, INPUTS, dtype=kind)
            for seed, (name, (kind, rows)) in enumerate(tensors.items())
        }

    def dtype(self, name):
        rows = self.names[name]
        return rows.stored if isinstance(rows, Blocks) else rows.dtype

    def stored_type(self, name):
        return str(self.dtype(name))

    def shape(self, name):
        return len(self.names[name]), INPUTS

    def read(self, name, shape=None):
        return dequantised(self.names[name]).float()

    def read_runs(self, name, shape, rows):
        assert shape[-1] == INPUTS
        return (self.names[name][first : min(first + 7, rows.stop)] for first in rows[::7])


def wanted(*parts, kept=range(INPUTS), **details):
    return WantedMatrix(
        parts=tuple(Part(name, 40, rows) for name, rows in parts), inputs=INPUTS, kept_inputs=kept, **details
    )


def assert_loads(reader, matrix, expected):
    """On the CPU too, where it has no experts."""
    assert torch.equal(torch.cat(list(reader.runs(matrix))).float(), expected)
    assert torch.equal(reader.load(matrix, ReferenceBackend()).weight.flatten(0, -2).float(), expected)
    if not matrix.experts:
        backend, x = CpuBackend(1), torch.randn(3, expected.shape[1], generator=torch.Generator().manual_seed(0))
        loaded, store = reader.load(matrix, backend), backend.kv_store([KvSpec(1, 1, 2, torch.float32)])
        store.allocate(1)
        forward = backend.compile(lambda ops: [ops.linear(ops.input(x.shape[1]), loaded)], store)
        assert relative_error(forward([chain([0], [0] * 3)], x)[0], x @ expected.T) < 0.05


@pytest.mark.parametrize(
    ("weights", "kept", "name"),
    [
        ("auto", range(512), "Q4_K+float16+Q6_K"),
        ("int4", range(512), "Q4_K+float16+Q6_K"),
        ("float32", range(512), "torch.float32"),
        ("auto", range(96, 300), "Q4_K+float16+Q6_K"),
        ("int8", range(20, 512), "torch.float32"),
    ],
)
def test_parts_keep_their_types(weights, kept, name):
    types = {"q": "Q4_K", "k": "Q4_K", "z": torch.float16, "v": "Q6_K"}
    checkpoint = Held({f"{part}.weight": (kind, 40) for part, kind in types.items()})
    reader, matrix = (
        WeightReader(checkpoint, weights),
        wanted(*((part, range(5, 38)) for part in types), kept=kept, zero_rows=3),
    )
    assert str(reader.spec(matrix).dtype) == name
    assert reader.kv_type(matrix) == (torch.float32 if weights == "float32" else torch.float16)
    rows = [*(checkpoint.read(f"{part}.weight")[5:38] for part in types), torch.zeros(3, INPUTS)]
    assert_loads(reader, matrix, torch.cat(rows)[:, kept.start : kept.stop])


def test_floats_beside_quantised_matrices_are_still_rounded():
    reader = WeightReader(Held({"q.weight": ("Q8_0", 40), "k.weight": (torch.float16, 40)}), "int8")
    assert [str(reader.spec(wanted((part, range(40)))).dtype) for part in "qk"] == ["Q8_0", "torch.int8"]


def test_interleaved_experts():
    checkpoint = Held({"both": ("MXFP4", 3 * 80)})
    matrix = wanted(("{}.gate", range(8, 40)), ("{}.up", range(8, 40)), fused="both", experts=3, gate=SILU)
    reader, matrix = WeightReader(checkpoint, "auto"), replace(matrix, is_interleaved=True)
    assert str(reader.spec(matrix).dtype) == "MXFP4"
    assert_loads(reader, matrix, checkpoint.read("both").view(3, 40, 2, INPUTS)[:, 8:].transpose(1, 2).flatten(0, 2))


@pytest.mark.parametrize(("last", "name"), [("Q5_K", "Q4_K+Q5_K"), ("Q8_0", "torch.float32")])
def test_experts_of_several_types(last, name):
    types = {"0.gate": "Q4_K", "0.up": "Q5_K", "1.gate": "Q4_K", "1.up": last}
    checkpoint = Held({f"{part}.weight": (kind, 40) for part, kind in types.items()})
    reader = WeightReader(checkpoint, "auto")
    matrix = wanted(("{}.gate", range(40)), ("{}.up", range(40)), experts=2, gate=SILU)
    assert str(reader.spec(matrix).dtype) == name
    assert_loads(reader, matrix, torch.cat([checkpoint.read(name) for name in checkpoint.names]))
