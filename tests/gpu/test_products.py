"""Products and lookups in every layout against dequantised weights, and against themselves in other batches."""

import logging
from dataclasses import replace

import pytest
import torch

from sooner.backends.base import GELU, PRODUCT, SIGMOID, SILU, Gate, KvSpec, MatrixSpec, Norm, Routing
from sooner.backends.block_formats import Band, MixedFormat
from sooner.backends.blocks import dequantised
from sooner.backends.gpu import product, tile_check, tiles
from sooner.backends.gpu.chips import Chip
from sooner.backends.gpu.packing import pack, packed_bytes
from sooner.backends.gpu.tiles import Sizes, Tile, Use
from sooner.backends.quantise import BITS, INT4, quantise_weights
from sooner.backends.reference import ReferenceBackend
from support.blocks import NAMES, random_blocks
from support.decoders import chain, noise, relative_error

TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 0.03}
CLAMPED = Gate("clamped_silu", 1.702, 0.7)
AMPERE = Chip(8, 99 << 10)


def compiled(backend, forward, dtype=torch.float16):
    """A function of the tokens and the inputs."""
    store = backend.kv_store([KvSpec(1, 1, 2, dtype)])
    run = backend.compile(forward, store)
    store.allocate(20)
    return lambda tokens, *inputs: [one.cpu().clone() for one in run([chain(range(20), tokens)], *inputs)]


def in_floats(spec, parts, bias=None):
    return ReferenceBackend().load_matrix(replace(spec, dtype=torch.float32), map(dequantised, parts), bias)


def linear(backend, matrix, x, dtype=torch.float16):
    return compiled(backend, lambda ops: [ops.linear(ops.input(x.shape[1]), matrix)], dtype)([0] * len(x), x)[0]


@pytest.mark.parametrize("dtype", [*TOLERANCES, torch.int8, INT4], ids=str)
def test_floats_and_rounded_weights(backend, dtype):
    spec, x, weight, bias = MatrixSpec(75, 150, dtype), noise(70, 150), noise(75, 150, seed=1) / 10, noise(75, seed=2)
    matrix, residual = backend.load_matrix(spec, weight.split(25), bias), noise(70, 75, seed=3)
    if dtype in BITS:  # Where two scales fit about as well, a device may choose the other.
        weight = torch.mul(*quantise_weights(weight.to(backend.device), dtype)).flatten(1)[:, :150].cpu()
    else:
        weight = weight.to(dtype).float()
    run = compiled(backend, lambda ops: [ops.add_linear(ops.input(75), ops.input(150), matrix), ops.embed(matrix)])
    ours, looked_up = run(range(70), residual, x)
    assert relative_error(ours, residual + x @ weight.T + bias) < TOLERANCES.get(dtype, 3e-3)
    assert torch.equal(looked_up, weight[:70])
    assert torch.equal(run([0, 0], residual[[67, 5]], x[[67, 5]])[0], ours[[67, 5]])


@pytest.mark.parametrize("gate", [SILU, GELU, SIGMOID, PRODUCT, CLAMPED], ids=lambda gate: gate.activation)
def test_gates(backend, gate):
    spec, parts, bias = MatrixSpec(75, 40, torch.float32, gate), noise(150, 40).split(60), noise(150, seed=1)
    x = noise(3, 40, seed=2) / 4
    x[2, 0] = torch.nan
    ours = linear(backend, backend.load_matrix(spec, parts, bias), x)
    assert relative_error(ours[:2], linear(ReferenceBackend(), in_floats(spec, parts, bias), x)[:2]) < 1e-5
    assert ours[2].isnan().all()


@pytest.mark.parametrize("name", NAMES)
def test_stored_values_are_the_ones_multiplied(backend, name):
    blocks, weight = random_blocks(name, 66, 256)
    spec, x = MatrixSpec(66, 256, blocks.stored), noise(4, 256)
    matrix, tokens = backend.load_matrix(spec, [blocks[:1], blocks[1:]], None), [65, 0, 9, 63]
    ours, looked_up = compiled(backend, lambda ops: [ops.linear(ops.input(256), matrix), ops.embed(matrix)])(tokens, x)
    assert relative_error(looked_up, weight[tokens]) < 2e-7
    assert relative_error(ours, x @ weight.T) < 3e-3


@pytest.mark.parametrize("name", NAMES)
def test_a_layout_takes_about_its_stored_size(name):
    format = random_blocks(name, 1, 256)[0].stored
    spec = MatrixSpec(4096, 4096, format)
    assert 0 < 8 * (packed_bytes(spec) - spec.bytes) / 4096**2 < 0.26


@pytest.mark.parametrize("name", ["Q8_0", "Q5_K", "Q6_K", "Q3_K", "IQ2_S", "MXFP4", "AWQ"])
def test_cut_and_reordered_columns_in_the_other_layout(backend, name):
    blocks, weight = random_blocks(name, 5, 512)
    groups = [9, 3, 4, 15, 0]
    spec, rows = MatrixSpec(7, 160, blocks.stored.in_runs(32)), blocks.gather_groups(groups)
    matrix = pack(spec, [rows], None, backend.device, AMPERE if backend.chip.major == 9 else Chip())
    [looked_up] = compiled(backend, lambda ops: [ops.embed(matrix)])(range(7))
    assert relative_error(looked_up[:5], weight.view(5, -1, 32)[:, groups].flatten(1)) < 2e-7
    assert not looked_up[5:].any()


def test_every_exponent_and_e4m3_number_is_exact(backend):
    blocks, _ = random_blocks("MXFP4", 32, 256)
    blocks.arrays["raw"].view(256, 17)[:, 0] = torch.arange(256).clamp(max=232)  # Up to 2^104.
    floats, _ = random_blocks("FP8", 32, 256)
    assert len(floats.arrays["codes"].unique()) == 254
    for rows in (blocks, floats):
        matrix = backend.load_matrix(MatrixSpec(32, 256, rows.stored), [rows], None)
        assert torch.equal(compiled(backend, lambda ops, own=matrix: [ops.embed(own)])(range(32))[0], rows.dequantise())


@pytest.mark.parametrize("gate", [None, CLAMPED], ids=["side by side", "gated"])
def test_mixed_formats(backend, gate):
    parts = [random_blocks("Q4_K", 35, 256)[0], noise(35, 256).bfloat16() / 10]
    parts += [] if gate else [random_blocks("Q6_K", 10, 256)[0]]
    format = MixedFormat(tuple(Band(len(part), getattr(part, "stored", torch.bfloat16)) for part in parts))
    spec, bias, x = MatrixSpec(35 if gate else 80, 256, format, gate), noise(sum(map(len, parts))), noise(3, 256) / 3
    matrix, expected = backend.load_matrix(spec, parts, bias), in_floats(spec, parts, bias)
    assert relative_error(linear(backend, matrix, x), linear(ReferenceBackend(), expected, x)) < 0.02
    if not gate:
        [looked_up] = compiled(backend, lambda ops: [ops.embed(matrix)])(tokens := [79, 34, 35, 70, 0])
        assert relative_error(looked_up, expected.weight[tokens]) < 2e-7


SMALL = Sizes((Tile(16, 64, 4, 3), Tile(32, 64, 4, 3), Tile(64, 128, 8, 3)), programs=9, least_run=64, busy_warps=16)
"""With these, a small matrix takes every path that a real one does."""


@pytest.mark.parametrize(("name", "gate"), [("float16", None), ("Q4_0", SILU)])
def test_runs_add_up_alike_in_one_program_and_in_many(backend, monkeypatch, name, gate):
    monkeypatch.setattr(tiles, "SIZES", SMALL)
    rows = random_blocks(name, 130, 640)[0] if gate else noise(130, 640).half() / 10
    spec = MatrixSpec(130 // (1 + bool(gate)), 640, rows.stored if gate else rows.dtype, gate)
    matrix, x = backend.load_matrix(spec, [rows], bias := noise(130)), noise(70, 640, seed=1) / 3
    schedules = [tiles.plan(matrix.bands[0], Use(torch.float16), SMALL)[height] for height in (16, 32, 128)]
    assert [(how.tile.rows, how.spread) for how in schedules] == [(16, 3), (32, 3), (64, 1)]
    run = compiled(backend, lambda ops: [ops.linear(ops.input(640), matrix)])
    [ours] = run([0] * 70, x)
    assert relative_error(ours, linear(ReferenceBackend(), in_floats(spec, [rows], bias), x)) < 3e-3
    for some in ([69], list(range(40, 20, -1))):
        assert torch.equal(run([0] * len(some), x[some])[0], ours[some])


@pytest.mark.parametrize("chosen", [0, 8])
@pytest.mark.parametrize(("outputs", "inputs"), [(128, 2048), (4096, 4096), (4096, 12288), (24576, 4096), (16, 65536)])
def test_real_shapes_have_one_order_of_sums_and_fit_the_workspace(outputs, inputs, chosen):
    spec = MatrixSpec(outputs, inputs, torch.bfloat16, experts=128 if chosen else 1)
    [band] = pack(spec, [], None, torch.device("meta"), Chip()).bands
    schedules, shared = tiles.plan(band, Use(torch.bfloat16, chosen=chosen), tiles.SIZES), product.Workspace.on("meta")
    assert len({how.run_steps for how in schedules.values()}) == 1
    x, table = torch.empty((0, inputs), device="meta"), torch.empty((0, 1))
    for rows in (1, 17, 64, 130, 300, 513, 2048, 4096, 300_000):
        how = tiles.schedule_for(schedules, rows)
        which = product.Grouped(table, table, 1, rows * chosen) if chosen else product.Counted(table, 0, rows)
        first, columns, last = product.multiply(band, product.Operands(x, x), which, how, shared).grid
        assert max(columns, last) <= 65535
        assert how.spread == 1 or first * columns * last * how.tile.rows * how.tile.columns <= len(shared.partials)
        if rows == 1 and outputs >= 4096:
            assert first * columns * last >= 2 * 132


@pytest.mark.parametrize("fault", [None, "tile", "spread"])
def test_schedules_that_round_otherwise_are_not_used(backend, monkeypatch, caplog, fault):
    def multiply(band, operands, rows, how, shared):
        is_faulty = {None: False, "tile": how.tile.rows == 16, "spread": how.spread > 1}[fault]
        how = how._replace(run_steps=band.steps, spread=1) if is_faulty else how
        return product.multiply(band, operands, rows, how, shared)

    monkeypatch.setattr(tiles, "SIZES", replace(SMALL, least_run=128))
    monkeypatch.setattr(tile_check, "multiply", multiply)
    monkeypatch.setattr(tile_check, "_ROWS", 16)
    tile_check._warn.cache_clear()
    [band] = backend.load_matrix(MatrixSpec(64, 256, torch.float16), [noise(64, 256)], None).bands
    with caplog.at_level(logging.WARNING, "sooner"):
        kept = tile_check.checked_plan(band, Use(torch.float16), product.Workspace.on(backend.device))
    expected = {None: ({16, 32, 64}, {1, 2}), "tile": ({32}, {1, 2}), "spread": ({32}, {1})}[fault]
    assert ({how.tile.rows for how in kept.values()}, {how.spread for how in kept.values()}) == expected
    assert ("slower" in caplog.text) == bool(fault)


class Mixture:
    """Two layers of experts that share their scores. The second adds to the first."""

    def __init__(self, backend, count, routing, names=None, units=20, width=40):
        def matrix(outputs, inputs, gate, names):
            if names:
                parts = [random_blocks(name, outputs, inputs, seed)[0] for seed, name in enumerate(names * count)]
                bands = tuple(Band(outputs, part.stored) for part in parts[: len(names)])
                format = MixedFormat(bands) if len(set(names)) > 1 else bands[0].format
            else:
                parts, format = [noise(count * outputs * (1 + bool(gate)), inputs) / inputs**0.5], torch.float32
            spec, bias = MatrixSpec(outputs, inputs, format, gate, count), noise(sum(map(len, parts)), seed=1) / 4
            load = in_floats if isinstance(backend, ReferenceBackend) else backend.load_matrix
            return load(spec, parts, bias)

        both = matrix(units, width, CLAMPED, names), matrix(width, units, None, names and names[:1])
        norm = Norm(1 + noise(width) / 4, 1e-6)

        def forward(ops):
            x, scores = ops.input(width), ops.input(count)
            first = ops.experts(x, norm, scores, routing, *both, None)
            return [ops.experts(x, None, scores, routing, *both, first)]

        self._run = compiled(backend, forward)

    def __call__(self, x, scores):
        return self._run([0] * len(x), x, scores)[0]


@pytest.mark.parametrize(
    ("count", "routing", "names", "rows"),
    [
        (3, Routing(2, scales=noise(3)), None, 50),
        (512, Routing(3, renormalises=False), None, 2),
        (4, Routing(2), ["MXFP4", "MXFP4"], 3),
        (2, Routing(1, renormalises=False), ["Q4_0", "Q8_0"], 80),
    ],
    ids=["several tiles", "many", "quantised", "mixed"],
)
def test_experts(backend, count, routing, names, rows):
    sizes = (32, 64) if names else (20, 40)
    ours, reference = (Mixture(one, count, routing, names, *sizes) for one in (backend, ReferenceBackend()))
    x, scores = noise(rows, sizes[1]), 2 * noise(rows, count, seed=1)
    scores[:, 0] += 5  # It has more rows than a tile.
    together = ours(x, scores)
    assert relative_error(together, reference(x, scores)) < (5e-3 if names else 1e-5)
    assert torch.equal(ours(x[-1:], scores[-1:]), together[-1:])


def test_ties_go_to_the_lowest_expert_and_nan_prevails(backend):
    inf, nan = torch.inf, torch.nan
    scores = torch.tensor(
        [[1, 1, 1, 1], [-0.0, -1, -0.0, 0], [-inf, -inf, -3, -inf], [-2, -5, -1, -2], [9, 8, 7, -nan]]
    )
    ours, expected = (Mixture(one, 4, Routing(2))(noise(5, 40), scores) for one in (backend, ReferenceBackend()))
    assert relative_error(ours[:4], expected[:4]) < 1e-5
    assert ours[4].isnan().all()
