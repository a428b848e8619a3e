"""Weights that came quantised: their values are kept exactly, and their products are right and invariant."""

import functools

import gguf
import pytest
import torch

from sooner.backends.base import GELU, SILU, KvSpec, MatrixSpec, Norm, Routing
from sooner.backends.block_formats import Band, BlockFormat, MixedFormat, Plane
from sooner.backends.blocks import Blocks, grouped_format
from sooner.backends.cpu import CpuBackend
from sooner.backends.gguf_types import GGUF_FORMATS
from sooner.backends.reference import ReferenceBackend
from support.blocks import GROUPED, NAMES, random_blocks
from support.decoders import chain, relative_error

TUNED = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"]
random_blocks = functools.cache(random_blocks)


def compiled(backend, function):
    """Gives the result for some tokens and inputs."""
    store = backend.kv_store([KvSpec(1, 1, 2, torch.float32)])
    store.allocate(16)
    forward = backend.compile(lambda ops: [function(ops)], store)
    return lambda count, *inputs: forward([chain(range(16), range(count))], *inputs)[0].clone()


def looked_up(backend, format, rows):
    table = backend.load_matrix(MatrixSpec(len(rows), rows.inputs, format), [rows[:13], rows[13:]], None)
    return compiled(backend, lambda ops: ops.embed(table))(len(rows))


def product(backend, spec, parts, bias=None):
    matrix = backend.load_matrix(spec, parts, bias)
    run = compiled(backend, lambda ops: ops.add_linear(ops.input(spec.outputs), ops.input(spec.inputs), matrix))
    return lambda x: run(len(x), torch.ones(len(x), spec.outputs), x) - 1


def random_inputs(rows, width):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(1))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_invariant(run, threaded, *inputs):
    expected = run(*inputs)
    for rows in [*range(1, 10), 17]:
        assert torch.equal(run(*(x[rows : 2 * rows] for x in inputs)), expected[rows : 2 * rows]), rows
    assert torch.equal(threaded(*inputs), expected)


def test_every_type_that_gguf_decodes_has_a_layout():
    assert {kind.name for kind in gguf.quants._type_traits} - {"BF16"} == set(GGUF_FORMATS)


@pytest.mark.parametrize("name", NAMES)
def test_values_are_kept_exactly(variant, name):
    rows, weights = random_blocks(name, 75, 700 if name in GROUPED else 768, is_tame=False)
    assert_same(looked_up(CpuBackend(2), rows.stored, rows), weights)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_rows_and_columns_are_chosen(name):
    rows, weights = random_blocks(name, 75, 768, is_tame=False)
    order, groups = torch.arange(74, 0, -2), torch.arange(24).view(6, 4)[[3, 0, 5, 1, 2]].flatten()
    gathered = weights.view(75, 24, 32)[:, groups].flatten(1)
    for chosen, run, expected in [
        (rows[order], 256, weights[order]),
        (rows.columns(range(256, 600)), 256, weights[:, 256:600]),
        (rows.columns(range(96, 768)), 96, weights[:, 96:]),
        (rows.gather_groups(groups), 128, gathered),
        (rows.gather_groups(groups).columns(range(64, 320))[1::2], 64, gathered[1::2, 64:320]),
    ]:
        assert_same(chosen.dequantise(), expected)
        assert_same(looked_up(CpuBackend(1), rows.stored.in_runs(run), chosen), expected)


def test_rows_that_the_format_cannot_hold_are_refused():
    rows, _ = random_blocks("Q4_K", 75, 768)
    for format, wrong in [
        (rows.stored, rows.columns(range(128, 768))),
        (rows.stored.in_runs(128), rows.columns(range(64, 768))),
        (GGUF_FORMATS["Q4_0"], rows),
        (torch.float32, rows),
    ]:
        with pytest.raises(ValueError, match="do not fit"):
            looked_up(CpuBackend(1), format, wrong)
    with pytest.raises(ValueError, match="cannot be cut"):
        rows.columns(range(16, 64))
    with pytest.raises(ValueError, match="whole blocks"):
        Blocks.from_gguf("Q4_K", torch.zeros(2, 100, dtype=torch.uint8))
    with pytest.raises(ValueError, match="no layout"):
        grouped_format("GPTQ", 3, torch.float16, 128)
    format = grouped_format("FP8", 8, torch.float32, None, is_float=True)
    with pytest.raises(ValueError, match="NaN"):
        Blocks.from_planes(format, torch.full((1, 32), 255, dtype=torch.uint8), scales=torch.ones(1, 1))


@pytest.mark.parametrize("name", TUNED)
def test_tuned_types_take_little_more_than_in_the_file(variant, name):
    size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    spec = MatrixSpec(64, 512 if size == 256 else 576, GGUF_FORMATS[name])
    assert CpuBackend(1).load_matrix(spec, [], None).bytes == spec.bytes <= 1.03 * 64 * spec.inputs / size * block_bytes


@pytest.mark.parametrize("name", NAMES)
def test_a_product_is_tight_and_invariant(variant, name):
    rows, weights = random_blocks(name, 75, 768)
    x, bias = random_inputs(120, 590), random_inputs(1, 75)[0]
    arguments = (MatrixSpec(75, 590, rows.stored), [rows.columns(range(590))], bias)
    run = product(CpuBackend(1), *arguments)
    # The median, since an input that lies midway between two steps may round either way.
    errors = (run(x) - (expected := product(ReferenceBackend(), *arguments)(x))).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < 1e-5
    assert relative_error(run(x), x @ weights[:, :590].T + bias) < 0.03
    assert_invariant(run, product(CpuBackend(3), *arguments), x)
    x[1, 7] = torch.nan
    assert run(x[:3]).isnan().all(dim=1).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("codes", "table"),
    [(codes, ()) for codes in ("bits4", "bits5", "bits6", "bits8")]
    + [("table4", (-128, *range(14), 127)), ("small3", (-43, *range(6), 43))],
)
def test_the_largest_products_do_not_overflow(variant, codes, table):
    format = BlockFormat("extremes", codes, Plane(torch.float32, 256), table=table)
    signs = torch.cat([torch.ones(1, 64), torch.tensor([1, 1, -1, -1]).repeat(1, 16), random_inputs(8, 64).sign()])
    x = torch.cat([signs, -signs, torch.eye(64)[:4], torch.eye(64)[:4] + torch.eye(64)[16:20]])
    rows = Blocks.from_planes(format, (x > 0).byte() * (2**format.bits - 1), scales=torch.ones(1, 1))
    arguments = (MatrixSpec(len(x), 64, format), [rows])
    assert relative_error(product(CpuBackend(1), *arguments)(x), product(ReferenceBackend(), *arguments)(x)) < 1e-5


def banded(names, heights, inputs, gate=None, experts=1):
    """A spec, its parts and a bias. A name is a format's, or a floating-point type."""
    parts = [
        random_blocks(name, rows, 256, expert)[0].columns(range(inputs))
        if isinstance(name, str)
        else (random_inputs(rows, inputs).roll(expert, 0) / 10).to(name)
        for expert in range(experts)
        for name, rows in zip(names, heights, strict=True)
    ]
    bands = tuple(
        Band(len(part), part.stored if isinstance(part, Blocks) else part.dtype) for part in parts[: len(names)]
    )
    format = MixedFormat(bands) if len(set(names)) > 1 else bands[0].format
    spec = MatrixSpec(sum(heights) // (2 if gate else 1), inputs, format, gate, experts)
    return spec, parts, random_inputs(1, experts * sum(heights))[0] / 10


def test_bands_give_the_bits_of_separate_matrices(variant):
    spec, parts, bias = banded(["Q4_K", "Q6_K", torch.float16, "Q8_0"], [70, 3, 20, 32], 256)
    x, apart = random_inputs(120, 256), zip(spec.dtype.bands, parts, bias.split([70, 3, 20, 32]), strict=True)
    expected = [
        product(CpuBackend(1), MatrixSpec(rows, 256, own), [part], bias)(x) for (rows, own), part, bias in apart
    ]
    run = product(CpuBackend(1), spec, parts, bias)
    assert torch.equal(run(x), torch.cat(expected, dim=1))
    assert_invariant(run, product(CpuBackend(3), spec, parts, bias), x)


@pytest.mark.parametrize("names", [("Q5_K", "Q5_K"), ("IQ4_XS", "Q5_K"), (torch.float32, "Q2_K")], ids=str)
def test_gates(variant, names):
    arguments, x = banded(names, [45, 45], 256, GELU), random_inputs(120, 256)
    run = product(CpuBackend(1), *arguments)
    assert relative_error(run(x), product(ReferenceBackend(), *arguments)(x)) < 2e-3
    assert_invariant(run, product(CpuBackend(3), *arguments), x)


@pytest.mark.parametrize(
    "names",
    [("Q4_K", "Q4_K", "Q6_K"), ("MXFP4", "MXFP4", "MXFP4"), ("Q3_K", "Q8_0", "Q5_1"), ("FP8", "AWQ", "FP8")],
    ids="-".join,
)
def test_experts(variant, names):
    gate_up, down = banded(names[:2], [96, 96], 256, SILU, experts=5), banded(names[2:], [45], 96, experts=5)
    x, scores = random_inputs(120, 256), random_inputs(120, 5)
    scores[:, 4] = 2  # So it has more than one block of rows.

    def mixture(backend):
        matrices, norm = (backend.load_matrix(*gate_up), backend.load_matrix(*down)), Norm(torch.ones(256), 1e-5)
        run = compiled(
            backend, lambda ops: ops.experts(ops.input(256), norm, ops.input(5), Routing(2), *matrices, None)
        )
        return lambda x, scores: run(len(x), x, scores)

    assert relative_error(mixture(CpuBackend(1))(x, scores), mixture(ReferenceBackend())(x, scores)) < 0.01
    assert_invariant(mixture(CpuBackend(1)), mixture(CpuBackend(3)), x, scores)
