"""Every sample of every family gives `reference`'s logits, and the same bits however its tokens are fed."""

import random

import pytest
import torch

from sooner.backends.base import Segment
from sooner.backends.reference import ReferenceBackend
from sooner.cache.paging import StateUse
from sooner.models.base import KeptPath
from sooner.models.registry import families
from support.decoders import load_decoder, random_tokens, relative_error
from support.tiny import save_tiny_model

SAMPLES = [(kind, name) for kind, (family, _) in families().items() for name in family.samples or ["plain"]]
TEXT = random_tokens(random.Random(0), 35)
"""Longer than the samples' windows, their indexers' budgets and their first period of scores."""
CUT, WRONG = 31, 257


class Request:
    """Its pages for windows have other numbers than the rest."""

    def __init__(self, number, is_long):
        self.slot, self.is_long = number, is_long
        self.pages, self.window_pages = range(3 * number, 3 * number + 3), range(8 - 3 * number, 5 - 3 * number, -1)

    def chain(self, start, end, outputs):
        return self.tree(start, TEXT[start:end], range(-1, end - start - 1), outputs, end - start)

    def tree(self, start, tokens, parents, outputs, certain):
        state = StateUse(self.slot, certain)
        return Segment(self.pages, start, tokens, parents, outputs, self.window_pages, self.is_long, state)


@pytest.mark.parametrize(("kind", "name"), SAMPLES)
def test_a_family(backend, tmp_path, kind, name):
    save_tiny_model(tmp_path, kind, **families()[kind][0].samples.get(name, {}))
    model, reference = (load_decoder(tmp_path, backend=one, pages=9) for one in (backend, ReferenceBackend()))
    whole, parted = Request(0, is_long=True), Request(1, is_long=True)

    def run(model, *segments):
        return model.forward(segments).cpu().clone()

    # One request takes the text at once, in a batch with the first chunk of another.
    expected = run(model, parted.chain(0, CUT, 0), whole.chain(0, len(TEXT), 6))
    assert relative_error(expected, run(reference, whole.chain(0, len(TEXT), 6))) < 3e-4

    # That one goes on with a tree, in which each right guess stands after a wrong one, and then with a token alone.
    tree = parted.tree(CUT, [TEXT[CUT], WRONG, TEXT[CUT + 1], WRONG, TEXT[CUT + 2]], [-1, 0, 0, 2, 2], 5, 1)
    assert torch.equal(run(model, tree)[::2], expected[2:5])
    model.keep([KeptPath(parted.pages, CUT + 1, [1, 3], parted.window_pages, StateUse(parted.slot, 2))])
    assert torch.equal(run(model, parted.chain(CUT + 3, CUT + 4, 1)), expected[5:])
