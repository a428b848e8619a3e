"""A row's bits depend on its own text alone."""

import random

import pytest
import torch

from sooner.backends.base import Segment
from sooner.models.base import KeptPath
from sooner.weights.safetensors_checkpoint import SafetensorsCheckpoint
from support.decoders import chain, chain_logits, load_decoder, path_to, random_parents, random_tokens

TEXT = random_tokens(random.Random(0), 230)
PAGES = random.Random(1).sample(range(32), 32)


@pytest.fixture
def model(checkpoint, variant):
    return load_decoder(*checkpoint[:2])


def test_row_counts_and_chunks(model):
    expected = chain_logits(model, TEXT, chunk=1)
    for rows in [*range(1, 31), 112, 113, 225, 230]:
        assert torch.equal(chain_logits(model, TEXT[:rows], PAGES), expected[:rows]), rows
    for chunk in (7, 16, 113):
        assert torch.equal(chain_logits(model, TEXT, PAGES[::-1], chunk), expected), chunk


def test_threads(model, checkpoint):
    expected = chain_logits(model, TEXT)
    for threads in (2, 3):
        threaded = load_decoder(*checkpoint[:2], threads=threads)
        assert torch.equal(chain_logits(threaded, TEXT[:3], chunk=1), expected[:3])
        assert torch.equal(chain_logits(threaded, TEXT, chunk=200), expected)


def test_neighbours(model):
    rng, expected = random.Random(0), chain_logits(model, TEXT[:40])
    for before, after in [(1, 1), (13, 2), (100, 90)]:
        tree = Segment(range(32, 48), 0, random_tokens(rng, before), random_parents(rng, before), 1)
        logits = model.forward([tree, chain(PAGES, TEXT[:40]), chain(range(48, 64), random_tokens(rng, after))])
        assert torch.equal(logits[1:41], expected)


@pytest.mark.parametrize("start", [0, 61])
def test_a_node_equals_its_path_and_a_kept_path_equals_text(model, start):
    rng = random.Random(start)
    tokens, parents = random_tokens(rng, 70), random_parents(rng, 70)
    parents[40:] = range(38, 68)  # two interleaved branches, longer than the window
    if start:
        chain_logits(model, TEXT[:start], PAGES)
    in_one_pass = model.forward([Segment(PAGES, start, tokens, parents, 70)]).clone()
    for done in range(10, 71, 10):
        logits = model.forward([Segment(PAGES, start, tokens[done - 10 : done], parents[:done], 10)])
        assert torch.equal(logits, in_one_pass[done - 10 : done])
    for leaf in sorted(set(range(70)) - set(parents)):
        path = path_to(leaf, parents)
        expected = chain_logits(model, [*TEXT[:start], *(tokens[node] for node in path), 7], range(32, 64))
        assert torch.equal(in_one_pass[path], expected[start:-1])
    model.keep([KeptPath(PAGES, start, path)])
    assert torch.equal(model.forward([chain(PAGES, [7], start + len(path))]), expected[-1:])


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_stale_slots_and_siblings_never_reach_a_row(model, poison):
    expected = chain_logits(model, TEXT[:50])
    kv_dtype, native = model._kv.caches[0].dtype, model._kv.native
    for windowed in {bool(cache.window) for cache in model._kv.caches}:
        memory = torch.full((65 * native.page_bytes(windowed) // kv_dtype.itemsize,), poison, dtype=kv_dtype)
        native.attach(memory.view(torch.uint8).numpy(), windowed)
    assert torch.equal(chain_logits(model, TEXT[:19], PAGES, chunk=3), expected[:19])

    # The even nodes are siblings that are never fed, so their slots keep the poison.
    parents = []
    for token, row in zip(TEXT[19:50], expected[19:], strict=True):
        parents += [len(parents) - 1] * 2
        assert torch.equal(model.forward([Segment(PAGES, 19, [token], parents, 1)])[0], row)
    assert not model.forward([Segment(PAGES, 19, [0], [*parents, 60], 1)]).isfinite().any()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_poisoned_rows_of_the_same_pass_stay_apart(checkpoint, variant, poison, monkeypatch):
    read = SafetensorsCheckpoint.read

    def read_poisoned(self, name, shape, rows):
        tensor = read(self, name, shape)
        if name == "model.embed_tokens.weight":
            tensor[257] = poison
        return [tensor[rows.start : rows.stop]]

    monkeypatch.setattr(SafetensorsCheckpoint, "read_runs", read_poisoned)
    model = load_decoder(*checkpoint[:2])
    expected = chain_logits(model, TEXT[:30])
    tokens = [token for good in TEXT[:30] for token in (257, good)]
    logits = model.forward([Segment(PAGES, 0, tokens, [node - 1 - node % 2 for node in range(60)], 60)])
    assert torch.equal(logits[1::2], expected)
    assert logits[::2].isnan().all()
