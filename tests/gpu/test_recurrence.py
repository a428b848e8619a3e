"""Convolutions and the delta rule: against `reference`, and with the same bits however a token arrives."""

import random
from functools import partial

import pytest
import torch

from sooner.backends.base import (
    ConvolutionShape,
    DeltaShape,
    Segment,
)
from sooner.backends.gpu import walks
from sooner.backends.reference import ReferenceBackend
from sooner.cache.paging import StateUse
from support.decoders import path_to, random_parents, relative_error
from support.recurrence import PAGES, SLOTS, RecurrentLayer, inputs, text

CONVOLUTION, DELTA = ConvolutionShape(38, 4), DeltaShape(1, 1, 6, 5)
# The ragged ones fill no strip, and have several strips or heads.
SHAPES = {
    "ragged convolution": CONVOLUTION,
    "shortest convolution": ConvolutionShape(32, 2),
    "long convolution": ConvolutionShape(9, 10),
    "ragged heads": DeltaShape(2, 4, 10, 3),
    "ragged strips": DeltaShape(1, 1, 128, 12),
}
Layer = partial(RecurrentLayer, twins_before=1, log10_slowest_decay=-1, trail_rows=32)
# The root and its first child each have a leaf and two branches.
TREE = [-1, -1, 0, 0, 2, -1, 3, 5, 6, 0]


def speculate(layer, shape):
    """Text with a tree on it, then trees in two passes, folds, and text from each state and snapshot."""
    crowned = (StateUse(0, 2, trail=[2, 0, 1]), [-1, 0, 1, 1, 2], inputs(shape, 5))
    rows = [layer.run(crowned, text(1, inputs(shape, 4, seed=1), [(2, 2)]))]
    trails, tree = [range(5), range(9, 4, -1)], [-1, -1, 0, 2, 1]
    for done, count in [(3, 3), (5, 2)]:
        parts = [
            (StateUse(slot, trail=trails[slot][:done]), tree[:done], inputs(shape, count, done + slot))
            for slot in range(2)
        ]
        rows.append(layer.run(*parts))
    layer.states.fold([StateUse(0, trail=[0, 2, 3]), StateUse(1, snapshots=[(1, 3)], trail=[8, 5])])
    rows.append(layer.run(*(text(slot, inputs(shape, 1, seed=slot)) for slot in range(4))))
    return torch.cat(rows)


@pytest.mark.parametrize("name", SHAPES)
def test_against_the_reference(backend, name):
    shape, is_plain = SHAPES[name], not name.startswith(("ragged convolution", "ragged heads"))
    ours, expected = (speculate(Layer(one, shape, is_plain=is_plain), shape) for one in (backend, ReferenceBackend()))
    assert relative_error(ours, expected) < 1e-4


def test_rates_and_keys_at_their_extremes(backend):
    x = inputs(DELTA, 12)
    x[:, -2:] *= 80
    x[3::4, : 2 * DELTA.key_dim] = 0
    ours, expected = (Layer(one, DELTA).run(text(0, x)) for one in (backend, ReferenceBackend()))
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("shape", "chunks"), [(CONVOLUTION, [1, 2, 66, 2]), (DELTA, [1, 3, 1])])
def test_text_keeps_its_bits_in_any_chunks_and_batch(backend, shape, chunks):
    x, layer = inputs(shape, sum(chunks)), Layer(backend, shape)
    expected = layer.run(text(0, x))
    poison = (StateUse(1, 1, trail=[0, 1]), [-1, 0, 0], torch.full_like(x[:3], torch.nan))
    found = [layer.run(poison, text(4, chunk))[3:] for chunk in x.split(chunks)]
    assert torch.equal(torch.cat(found), expected)
    assert layer.bits(4) == layer.bits(0)


@pytest.mark.parametrize("shape", [CONVOLUTION, DELTA])
def test_a_guess_has_the_bits_of_its_path_as_text(backend, shape):
    prompt, x, layer = inputs(shape, 2), inputs(shape, len(TREE), seed=1), Layer(backend, shape)
    layer.run(text(0, prompt))
    expected, states = torch.zeros_like(layer.run(text(1, x[:1]))).repeat(len(TREE), 1), {}
    for leaf in set(range(len(TREE))) - set(TREE):
        layer.states.restore(1, 0)
        expected[path_to(leaf, TREE)] = layer.run(text(1, x[path_to(leaf, TREE)]))
        states[leaf] = layer.bits(1)

    trail, on_prompt = random.Random(2).sample(range(32), len(TREE)), [-1, 0, *(2 + parent for parent in TREE)]
    assert torch.equal(layer.run((StateUse(2, 2, trail=trail), on_prompt, torch.cat([prompt, x])))[2:], expected)
    trail = [32 + row for row in trail]
    for begin, end in [(0, 4), (4, 7), (7, 10)]:
        layer.states.reserve_trail(33 + 10 * end)  # It grows under the captured pass, and keeps its rows.
        assert torch.equal(layer.run((StateUse(2, trail=trail[:end]), TREE[:end], x[begin:end])), expected[begin:end])
    assert layer.bits(2) == layer.bits(0), "guesses only read the state"

    for leaf, state in states.items():
        layer.states.restore(3, 2)
        layer.states.fold([StateUse(3, trail=[trail[at] for at in path_to(leaf, TREE)])])
        assert layer.bits(3) == state


@pytest.mark.parametrize("shape", [CONVOLUTION, DELTA])
def test_a_snapshot_is_the_state_at_its_token(backend, shape):
    x, layer = inputs(shape, 4), Layer(backend, shape)
    layer.run(text(0, x, [(4, 1), (1, 2)]), (StateUse(3, trail=range(4)), range(-1, 3), x))
    layer.states.fold([StateUse(3, snapshots=[(1, 4)], trail=range(4))])
    assert not any(layer.bits(5))
    layer.run(text(5, x[:1]))
    assert layer.bits(0) == layer.bits(1) == layer.bits(3) != layer.bits(5) == layer.bits(2) == layer.bits(4)
    layer.states.restore(0, None)
    assert not any(layer.bits(0))


def test_more_states_than_a_tile_holds(backend):
    shape = ConvolutionShape(3, 34)  # One state fills a tile.
    x, layers = inputs(shape, 5), [Layer(one, shape) for one in (backend, ReferenceBackend())]
    for part in ([text(0, x[:2])], [text(0, x[2:], [(1, 1)])], [text(1, x[:1]), text(0, x[:1])]):
        assert relative_error(*(layer.run(*part) for layer in layers)) < 1e-5


@pytest.mark.parametrize("old", [0, 9, 39])
def test_a_tour_reaches_each_new_guess_from_its_parent(old):
    for seed in range(20):
        parents, state, seen = random_parents(random.Random(seed), 40), -1, set()
        for guess, flags in walks.tour(tuple(parents), old):
            assert parents[guess] == (-1 if flags & walks.RESTARTS.value else state)
            state = guess if flags & walks.ADVANCES.value else state
            seen.add(guess)
        assert seen == {node for new in range(old, 40) for node in path_to(new, parents)}


def test_a_tour_repeats_nothing_for_leaves():
    comb = tuple(max(node // 2 * 2 - 2, -1) for node in range(24))
    assert len(walks.tour(comb, 0)) == len(comb)


@pytest.mark.parametrize(
    ("uses", "parents", "fault"),
    [
        ([None], [-1, 0], "names its state"),
        ([StateUse(SLOTS, 2)], [-1, 0], "outside"),
        ([StateUse(0, 2, [(1, -2)])], [-1, 0], "outside"),
        ([StateUse(0, 2), StateUse(0, 2)], [-1, 0], "twice"),
        ([StateUse(0, trail=[0, 32])], [-1, 0], "outside"),
        ([StateUse(0, trail=[1, 1])], [-1, 0], "twice"),
        ([StateUse(0, 1)], [-1, 0], "needs a trail"),
        ([StateUse(0, 1, trail=[0, 1])], [-1, 0, 1], "first pass"),
        ([StateUse(0, 2)], [-1, -1], "chain"),
        ([StateUse(0, 1, trail=[0])], [-1, -1], "follow all"),
        ([StateUse(0, 2, [(3, 1)])], [-1, 0], "misplaced"),
    ],
)
def test_what_would_crash_a_gpu_is_refused(uses, parents, fault):
    with pytest.raises(ValueError, match=fault):
        walks.describe_walks([Segment(PAGES, 0, [0, 0], parents, 0, state=use) for use in uses], SLOTS, 32)
