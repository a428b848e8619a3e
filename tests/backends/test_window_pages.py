"""Layers with a window go by a page table of their own, and leave the pages that the window has passed alone."""

import random

import pytest
import torch

from sooner.backends.base import Segment
from sooner.backends.reference import ReferenceBackend
from sooner.cache.pages import PAGE_TOKENS, pages_for
from sooner.models.base import KeptPath
from support.decoders import chain_logits, load_decoder, random_tokens, relative_error
from support.tiny import save_tiny_model

TEXT = random_tokens(random.Random(0), 150)
WINDOW, RING = 21, 6
PASSED = RING
"""The page that stands for every passed one. The others are used in turn."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windows")
    save_tiny_model(folder, "qwen3", head_dim=20, use_sliding_window=True, sliding_window=WINDOW, max_window_layers=1)
    return folder


def speculate(model):
    """The text's logits, from trees in which each of its tokens stands after a wrong sibling."""
    pages, start, logits = range(16), 0, []
    for count in [1] * 40 + [20, 3, 17, 16, 2, 19, 13, 20]:
        first, end = max(start + 1 - WINDOW, 0) // PAGE_TOKENS, pages_for(start + 2 * count)
        window_pages = [PASSED] * first + [page % RING for page in range(first, end)]
        tokens = [token for good in TEXT[start : start + count] for token in (257, good)]
        parents = [node - 1 - node % 2 for node in range(2 * count)]
        logits.append(model.forward([Segment(pages, start, tokens, parents, 2 * count, window_pages)])[1::2].clone())
        model.keep([KeptPath(pages, start, range(1, 2 * count, 2), window_pages)])
        start += count
    return torch.cat(logits)


@pytest.mark.parametrize("threads", [1, 3])
def test_passed_pages_are_neither_read_nor_written(folder, variant, threads):
    model = load_decoder(folder, threads=threads)
    expected = chain_logits(model, TEXT)
    memory = torch.full((RING + 1, model.window_page_bytes // 4), torch.nan)
    model._kv.native.attach(memory.flatten().view(torch.uint8).numpy(), True)
    assert torch.equal(speculate(model), expected)
    assert memory.isnan().all(dim=1).tolist() == [page == PASSED for page in range(RING + 1)]


def test_nor_by_the_reference(folder):
    model = load_decoder(folder, backend=ReferenceBackend())
    expected = chain_logits(model, TEXT)
    model.allocate(16, RING + 1)
    memory = model._kv.layers[1].fill_(torch.nan).view(RING + 1, -1)
    assert relative_error(speculate(model), expected) < 1e-4
    assert memory.isnan().all(dim=1).tolist() == [page == PASSED for page in range(RING + 1)]
