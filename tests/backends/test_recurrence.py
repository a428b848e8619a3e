"""Convolutions and the delta rule: against plain PyTorch, and with the same bits however a token arrives."""

import random
from functools import partial

import pytest
import torch

from sooner.backends.base import (
    ConvolutionShape,
    DeltaShape,
    KvSpec,
)
from sooner.backends.cpu import CpuBackend
from sooner.backends.reference import ReferenceBackend
from sooner.cache.paging import StateUse
from support.decoders import chain, noise, path_to, random_parents, relative_error
from support.recurrence import RecurrentLayer, inputs, text

# The ragged ones fill no vector and no strip, and have several strips.
SHAPES = {
    "ragged convolution": ConvolutionShape(301, 4),
    "shortest convolution": ConvolutionShape(128, 2),
    "ragged delta rule": DeltaShape(3, 6, 10, 45),
    "many small heads": DeltaShape(19, 19, 6, 3),
    "real delta rule": DeltaShape(1, 2, 128, 128),
}
TRAIL_ROWS = 64
Layer = partial(RecurrentLayer, trail_rows=TRAIL_ROWS)


@pytest.fixture(params=SHAPES.values(), ids=SHAPES)
def shape(request):
    return request.param


def speculate(layer, shape):
    """Two requests: text with a tree on it, then trees in several passes, folds, and text from a snapshot."""
    rng, trails = random.Random(0), [range(20), range(39, 19, -1)]
    crowned = (StateUse(0, 5, trail=[2, 0, 1]), [-1, 0, 1, 2, 3, 4, 4, 5], inputs(shape, 8))
    rows = [layer.run(crowned, text(1, inputs(shape, 40, seed=1), [(16, 2)]))]
    for _ in range(2):
        trees = [random_parents(rng, 20) for _ in trails]
        for done, count in [(11, 11), (12, 1), (20, 8)]:
            parts = [
                (StateUse(slot, trail=trails[slot][:done]), tree[:done], inputs(shape, count, rng.getrandbits(32)))
                for slot, tree in enumerate(trees)
            ]
            rows.append(layer.run(*parts))
        kept = [[trail[node] for node in path_to(19, tree)] for trail, tree in zip(trails, trees, strict=True)]
        layer.states.fold([StateUse(0, trail=kept[0]), StateUse(1, snapshots=[(1, 3)], trail=kept[1])])
    rows.append(layer.run(*(text(slot, inputs(shape, 3, seed=slot)) for slot in range(4))))
    return torch.cat(rows)


@pytest.mark.parametrize("is_plain", [False, True])
def test_against_the_reference(variant, shape, is_plain):
    ours, expected = (
        speculate(Layer(backend, shape, is_plain=is_plain), shape) for backend in (CpuBackend(3), ReferenceBackend())
    )
    assert relative_error(ours, expected) < 2e-5


def test_rates_and_keys_at_their_extremes(variant):
    shape = SHAPES["ragged delta rule"]
    x = inputs(shape, 30)
    x[:, -2 * shape.value_heads :] *= 40
    x[3::4, : 2 * shape.key_heads * shape.key_dim] = 0
    ours, expected = (Layer(backend, shape).run(text(0, x)) for backend in (CpuBackend(1), ReferenceBackend()))
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-3)


def test_text_keeps_its_bits_in_any_chunks_and_batch_on_any_threads(variant, shape):
    x, alone, threaded = inputs(shape, 23), Layer(CpuBackend(1), shape), Layer(CpuBackend(3), shape)
    expected = alone.run(text(0, x))
    poison = (StateUse(1, 1, trail=[0, 1, 2]), [-1, 0, 0, 1], torch.full_like(x[:4], torch.nan))
    found = [threaded.run(poison, text(4, chunk), text(2, x[:2]))[4:-2] for chunk in x.split([1, 2, 1, 17, 2])]
    assert torch.equal(torch.cat(found), expected)
    assert threaded.bits(4) == alone.bits(0)


TREES = {
    "random": random_parents(random.Random(1), 24),
    "siblings": [-1] * 24,
    "binary": [node // 2 - 1 for node in range(24)],
    # The path goes on through each first child, while the second waits: this needs the most buffers.
    "comb": [max(node // 2 * 2 - 2, -1) for node in range(24)],
}


@pytest.mark.parametrize("parents", TREES.values(), ids=TREES)
def test_a_guess_has_the_bits_of_its_path_as_text(variant, shape, parents):
    prompt, x = inputs(shape, 5), inputs(shape, len(parents), seed=1)
    plain, layer = Layer(CpuBackend(1), shape), Layer(CpuBackend(3), shape)
    plain.run(text(0, prompt))
    rows, states = [], []
    for node in range(len(parents)):
        plain.states.restore(1, 0)
        rows.append(plain.run(text(1, x[path_to(node, parents)]))[-1])
        states.append(plain.bits(1))
    expected, trail = torch.stack(rows), random.Random(2).sample(range(TRAIL_ROWS), len(parents))

    on_prompt = [*range(-1, 4), *(5 + parent for parent in parents)]
    assert torch.equal(layer.run((StateUse(2, 5, trail=trail), on_prompt, torch.cat([prompt, x])))[5:], expected)
    for counts in ([24], [1, 9, 1, 13]):
        done = 0
        for part in x.split(counts):
            done += len(part)
            found = layer.run((StateUse(2, trail=trail[:done]), parents[:done], part))
            assert torch.equal(found, expected[done - len(part) : done])
    assert layer.bits(2) == plain.bits(0), "guesses only read the state"

    for node in range(len(parents)):
        layer.states.restore(3, 2)
        layer.states.fold([StateUse(3, trail=[trail[at] for at in path_to(node, parents)])])
        assert layer.bits(3) == states[node]


@pytest.mark.parametrize("is_folded", [False, True])
def test_a_snapshot_is_the_state_at_its_token(variant, shape, is_folded):
    x, layer, snapshots = inputs(shape, 9), Layer(CpuBackend(3), shape), [(9, 1), (1, 4), (6, 2)]
    if is_folded:
        layer.run((StateUse(3, trail=range(9)), range(-1, 8), x))
        layer.states.fold([StateUse(3, snapshots=snapshots, trail=range(9))])
    else:
        layer.run(text(3, x, snapshots))
    assert not any(layer.bits(0) + layer.bits(5)), "the other slots stay empty"
    for count, slot in [*snapshots, (9, 3)]:
        layer.states.restore(0, None)
        layer.run(text(0, x[:count]))
        assert layer.bits(slot) == layer.bits(0)


def test_a_trail_that_grows_keeps_its_rows(shape):
    x, layer = inputs(shape, 4), Layer(CpuBackend(1), shape)
    layer.run(text(0, x), (StateUse(1, trail=range(4)), range(-1, 3), x))
    layer.states.reserve_trail(10 * TRAIL_ROWS)
    layer.states.fold([StateUse(1, trail=range(4))])
    assert layer.bits(1) == layer.bits(0)


def test_weighing(variant):
    def weigh(backend, x, scores):
        store = backend.kv_store([KvSpec(1, 1, 2, torch.float32)])
        store.allocate(1)
        forward = backend.compile(lambda ops: [ops.weigh(ops.input(45), ops.input(1))], store)
        return forward([chain([0], [0] * len(x))], x, scores)[0]

    x, scores = noise(7, 45), torch.linspace(-30, 30, 7)[:, None]
    together = weigh(CpuBackend(3), x, scores)
    assert relative_error(together, weigh(ReferenceBackend(), x, scores)) < 1e-5
    assert torch.equal(weigh(CpuBackend(1), x[3:5], scores[3:5]), together[3:5])
