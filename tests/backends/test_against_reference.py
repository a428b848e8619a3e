"""Every kernel variant and weight format against plain PyTorch."""

import random

import pytest
import torch

from sooner.backends import rotation
from sooner.backends.base import GELU, PRODUCT, SIGMOID, SILU, Gate, KvSpec, MatrixSpec, Segment
from sooner.backends.cpu import CpuBackend
from sooner.backends.quantise import BITS, round_weights
from sooner.backends.reference import ReferenceBackend
from sooner.backends.rotation import ROTATED
from sooner.backends.variants import variant_names
from sooner.models.base import KeptPath
from support.decoders import chain, load_decoder, path_to, random_parents, random_tokens, relative_error

# Rounding activations makes a tiny difference flip whole steps, so only float32 is tight through several layers.
TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 0.1, "int8": 0.1, "int4": 0.2}
GATES = [SILU, GELU, Gate("clamped_silu", 1.7, 1.5), SIGMOID, PRODUCT]


def speculate(model):
    """The logits of two requests on scattered pages: prompts, trees fed in several passes, and kept paths."""
    rng = random.Random(0)
    shuffled = rng.sample(range(64), 64)
    tables, lengths = [shuffled[:32], shuffled[32:]], [5, 70]
    prompts = [chain(pages, random_tokens(rng, length)) for pages, length in zip(tables, lengths, strict=True)]
    rows = [model.forward(prompts).clone()]
    for _ in range(3):
        trees = [random_parents(rng, 40) for _ in tables]
        for done, count in [(25, 25), (26, 1), (40, 14)]:
            segments = [
                Segment(pages, length, random_tokens(rng, count), parents[:done], rng.randint(0, count))
                for pages, length, parents in zip(tables, lengths, trees, strict=True)
            ]
            rows.append(model.forward(segments).clone())
        paths = [path_to(rng.randrange(30, 40), parents) for parents in trees]
        model.keep([KeptPath(*kept) for kept in zip(tables, lengths, paths, strict=True)])
        lengths = [length + len(path) for length, path in zip(lengths, paths, strict=True)]
    return torch.cat(rows)


def test_trees_windows_and_kept_paths(checkpoint, variant):
    folder, weights, name = checkpoint
    expected = speculate(load_decoder(folder, weights, backend=ReferenceBackend()))
    assert relative_error(speculate(load_decoder(folder, weights)), expected) < TOLERANCES[name]


@pytest.mark.parametrize("gate", [None, *GATES], ids=lambda gate: gate and gate[0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, *BITS], ids=str)
def test_one_product_is_tight_in_every_format(variant, dtype, gate):
    generator = torch.Generator().manual_seed(0)
    table = torch.randn(40, 300, generator=generator).bfloat16().float()  # so that no kernel rounds the inputs
    weight = torch.randn(75 * (2 if gate else 1), 300, generator=generator) / 10
    bias = torch.randn(len(weight), generator=generator)

    def product(backend):
        inputs = backend.load_matrix(MatrixSpec(40, 300, torch.float32), [table], None)
        matrix = backend.load_matrix(MatrixSpec(75, 300, dtype, gate), weight.split(25), bias)
        store = backend.kv_store([KvSpec(1, 1, 2, torch.float32)])
        store.allocate(3)
        forward = backend.compile(lambda ops: [ops.linear(ops.select_outputs(ops.embed(inputs)), matrix)], store)
        return forward([chain(range(3), list(range(40)))])[0]

    ours, expected = product(CpuBackend(1)), product(ReferenceBackend())
    # Where two int4 grids fit a group alike, the order of a sum decides, and that output differs.
    differing = (ours - expected).norm(dim=0) > 1e-5 * expected.norm(dim=0)
    assert differing.sum() <= 2 * (dtype == torch.int4)
    assert relative_error(ours, expected) < 0.05


def multiply(rows, weight, dtype):
    """The product, and the first rows of the matrix as it keeps them."""
    backend, width = CpuBackend(1), weight.shape[1]
    matrix = backend.load_matrix(MatrixSpec(len(weight), width, dtype), [weight], None)
    store = backend.kv_store([KvSpec(1, 1, 2, torch.float32)])
    store.allocate(8)
    forward = backend.compile(lambda ops: [ops.linear(ops.input(width), matrix), ops.embed(matrix)], store)
    return forward([chain(range(8), list(range(len(rows))))], rows)


@pytest.mark.parametrize("dtype", BITS, ids=str)
def test_the_largest_integer_products_do_not_overflow(variant, dtype):
    signs = torch.randint(2, (30, 256), generator=torch.Generator().manual_seed(0)) * 2.0 - 1
    runs = (torch.arange(256) < torch.tensor([1, 2, 3, 4, 6, 32, 256])[:, None]).float()
    rows = torch.cat([runs, -runs, signs])
    if dtype in ROTATED:  # These are the worst once they are rotated.
        rows = torch.cat([rows, rotation.hadamard(rows[None], 256)[0] * torch.tensor(rotation._SIGNS)])
    weight = rows.clone()
    weight[:, ::32] *= -1.125 if dtype == torch.int4 else 1  # Its grid reaches further on the largest weight's side.

    errors = (multiply(rows, weight, dtype)[0] - rows @ weight.T) / rows.norm(dim=1)[:, None] / weight.norm(dim=1)
    assert errors.abs().max() < {torch.int16: 1e-3, torch.int8: 0.03, torch.int4: 0.15}[dtype]


@pytest.mark.parametrize("width", [20, 96, 192, 256, 384, 576])
@pytest.mark.parametrize(("dtype", "error"), [(torch.int8, 0.03), (torch.int16, 4e-4)], ids=str)
def test_rotated_formats_bear_outliers_and_give_the_same_bits_on_every_variant(monkeypatch, dtype, error, width):
    generator = torch.Generator().manual_seed(width)
    rows, weight = torch.randn(2, 29, width, generator=generator)
    rows[:10, 3] *= 100
    rows[10:20] += 5
    rows[28] = 0
    results = {}
    for name in variant_names():
        monkeypatch.setenv("SOONER_KERNELS", name)
        results[name] = product, kept = multiply(rows, weight, dtype)
        assert relative_error(product[:28], rows[:28] @ weight.T) < error
        assert not product[28].any()
        assert torch.equal(kept, round_weights(weight, dtype)[:, :width])
    assert len({product.numpy().tobytes() for product, _ in results.values()}) == 1


def test_the_environment_forces_the_variant(variant):
    assert CpuBackend(1).description == f"cpu ({variant})"
