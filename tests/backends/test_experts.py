"""The mixture of experts, given its router's scores."""

import pytest
import torch

from sooner.backends.base import GELU, SILU, Gate, KvSpec, MatrixSpec, Norm, Routing
from sooner.backends.cpu import CpuBackend
from sooner.backends.reference import ReferenceBackend
from support.decoders import chain, noise, relative_error

# No size fills a vector or a group, the input is wider than a chunk of groups, and the rows fill two blocks.
WIDTH, UNITS, EXPERTS, ROWS = 270, 45, 19, 130
GATES = [SILU, GELU, Gate("clamped_silu", 1.7, 1.5)]
TOLERANCES = {
    torch.float32: 1e-5,
    torch.float16: 1e-5,
    torch.bfloat16: 0.01,
    torch.int16: 1e-3,
    torch.int8: 0.01,
    torch.int4: 0.02,
}
every_format = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


X, SCORES = noise(ROWS, WIDTH), noise(ROWS, EXPERTS, seed=1)
GATE_UP = noise(2 * EXPERTS, UNITS, WIDTH, seed=2) / WIDTH**0.5
DOWN = noise(EXPERTS, WIDTH, UNITS, seed=3) / UNITS**0.5


def mixture(backend, routing, dtype=torch.float32, gate=SILU, *, has_extras=False):
    """The extras are biases, a norm and a residual."""

    def matrix(weights, gate):
        bias = noise(weights[..., 0].numel(), seed=4) / 2 if has_extras else None
        return backend.load_matrix(MatrixSpec(*weights.shape[1:], dtype, gate, EXPERTS), weights, bias)

    gate_up, down = matrix(GATE_UP, gate), matrix(DOWN, None)
    norm = Norm(1 + noise(WIDTH, seed=5) / 3, 1e-6) if has_extras else None

    def forward(ops):
        x = ops.input(WIDTH)
        return [ops.experts(x, norm, ops.input(EXPERTS), routing, gate_up, down, x if has_extras else None)]

    store = backend.kv_store([KvSpec(1, 1, 2, torch.float32)])
    store.allocate(9)
    run = backend.compile(forward, store)
    return lambda x, scores: run([chain(range(9), [0] * len(x))], x, scores)[0].clone()


def by_hand(x, expert):
    gates, partners = x @ GATE_UP[2 * expert].T, x @ GATE_UP[2 * expert + 1].T
    return (gates * gates.sigmoid() * partners) @ DOWN[expert].T


@every_format
@pytest.mark.parametrize("gate", GATES, ids=lambda gate: gate.activation)
def test_against_the_reference(variant, dtype, gate):
    scores = SCORES.index_fill(1, torch.tensor(7), 3.0)  # So that one expert has two blocks.
    for threads, routing in ((1, Routing(3)), (3, Routing(4, False, noise(EXPERTS, seed=6)))):
        ours, expected = (
            mixture(backend, routing, dtype, gate, has_extras=threads > 1)(X, scores)
            for backend in (CpuBackend(threads), ReferenceBackend())
        )
        residual = X * (threads > 1)
        assert relative_error(ours - residual, expected - residual) < TOLERANCES[dtype]


@every_format
def test_a_row_keeps_its_bits_in_any_batch_on_any_threads(variant, dtype):
    scores = SCORES.index_fill(1, torch.tensor(7), 3.0)
    alone, threaded = (mixture(CpuBackend(threads), Routing(3, False), dtype, has_extras=True) for threads in (1, 3))
    expected = torch.cat([alone(x[None], own[None]) for x, own in zip(X, scores, strict=True)])
    order = noise(ROWS, seed=7).argsort()
    for rows in (order[:count] for count in (1, 2, 8, 9, 30, 112, 113, ROWS)):
        assert torch.equal(alone(X[rows], scores[rows]), expected[rows])
        assert torch.equal(threaded(X[rows], scores[rows]), expected[rows])


@pytest.mark.parametrize(
    ("raised", "chosen"),
    [({}, [0, 1, 2]), ({3: 1, 9: 1, 16: 1, 18: 1}, [3, 9, 16]), ({18: 2, 4: 1, 17: 1, 5: 1}, [18, 4, 5])],
    ids=["all tie", "the best tie", "the last places tie"],
)
def test_ties_go_to_the_lowest_expert(variant, raised, chosen):
    scores = torch.tensor([[float(raised.get(expert, 0)) for expert in range(EXPERTS)]])
    weights = scores[0, chosen].softmax(0)
    expected = sum(weight * by_hand(X[:1], expert) for weight, expert in zip(weights, chosen, strict=True))
    for backend in (CpuBackend(1), ReferenceBackend()):
        assert relative_error(mixture(backend, Routing(3))(X[:1], scores), expected) < 1e-5


@pytest.mark.parametrize("expert", [0, EXPERTS - 1])
def test_no_row_is_dropped_when_all_choose_one_expert(variant, expert):
    scores = SCORES.index_fill(1, torch.tensor(expert), 9.0)
    assert relative_error(mixture(CpuBackend(3), Routing(1))(X, scores), by_hand(X, expert)) < 1e-5


@pytest.mark.parametrize("routing", [Routing(1), Routing(3), Routing(3, False), Routing(EXPERTS)], ids=str)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_poisoned_score_reaches_its_own_row_alone(variant, poison, routing):
    run, scores = mixture(CpuBackend(3), routing, torch.int8), SCORES.clone()
    scores[:EXPERTS].fill_diagonal_(poison)
    scores[EXPERTS] = poison
    ours = run(X, scores)
    assert torch.equal(ours[EXPERTS + 1 :], run(X, SCORES)[EXPERTS + 1 :])
    assert ours[EXPERTS].isnan().all()
    if poison == -torch.inf:
        assert torch.equal(ours[:EXPERTS], run(X, scores.clamp(min=-1e4))[:EXPERTS])
    else:
        assert ours[:EXPERTS].isnan().all()
