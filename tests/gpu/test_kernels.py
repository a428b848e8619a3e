"""The forward pass's kernels against `reference`, and against themselves in other batches."""

import random

import pytest
import torch

from sooner.backends.base import Segment
from sooner.backends.gpu import playback
from sooner.backends.reference import ReferenceBackend
from sooner.errors import ModelError
from sooner.models.base import KeptPath
from support.decoders import chain, load_decoder, path_to, random_parents, random_tokens, relative_error
from support.tiny import save_tiny_model

TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 0.05}
PAGES = random.Random(0).sample(range(40), 40)


@pytest.mark.parametrize(("dtype", "weights"), [(torch.float32, "auto"), (torch.bfloat16, "int8")], ids=str)
def test_a_decoder_with_biases_norms_windows_and_kept_paths(backend, tmp_path, dtype, weights):
    shape = {"hidden_size": 60, "intermediate_size": 100, "num_attention_heads": 6, "head_dim": 20}
    window = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
    save_tiny_model(tmp_path, "qwen3", dtype=dtype, attention_bias=True, **shape, **window)

    def speculate(model):
        rng = random.Random(0)
        parents, rows = random_parents(rng, 8), []
        for segment in (
            Segment.chain(PAGES, 0, random_tokens(rng, 13), 2),
            Segment(PAGES, 13, random_tokens(rng, 5), parents[:5], 5),
            Segment(PAGES, 13, random_tokens(rng, 3), parents, 2),
        ):
            rows.append(model.forward([segment]).cpu().clone())
        model.keep([KeptPath(PAGES, 13, path := path_to(7, parents))])
        return torch.cat([*rows, model.forward([chain(PAGES, [7], 13 + len(path))]).cpu()])

    ours, expected = (speculate(load_decoder(tmp_path, weights, backend=one)) for one in (backend, ReferenceBackend()))
    assert relative_error(ours, expected) < 3 * TOLERANCES[dtype]


def test_static_buffers_survive_padding_growth_and_a_new_pool(backend, shallow, monkeypatch):
    text = random_tokens(random.Random(0), 21)
    expected = load_decoder(shallow, backend=backend).forward([chain(PAGES, text)]).clone()
    monkeypatch.setattr(playback, "BUCKETS", (2, 8))
    monkeypatch.setattr(playback, "_FIRST_ROOM", dict.fromkeys(playback._FIRST_ROOM, 2) | {"table": 40, "rows": 8})
    model = load_decoder(shallow, backend=backend)
    for chunks in ([1, 2, 5, 3, 9, 1], [3, 1]):  # Into a bucket, past each buffer, beyond the buckets, and back.
        start = 0
        for length in chunks:
            rows = model.forward([chain(PAGES, text[start : start + length], start)])
            assert torch.equal(rows, expected[start : start + length])
            start += length
        assert 2 in model._forward._graphs
        model.allocate(50)


@pytest.mark.parametrize(
    "segment",
    [chain([64], [1]), chain([0], [1] * 17), chain([0], [259]), Segment([0], 0, [1], [0], 1), chain([0], [])],
    ids=["page", "length", "token", "parent", "empty"],
)
def test_a_bad_segment_never_reaches_the_device(backend, shallow, segment):
    with pytest.raises(ValueError, match=r"segment|token|parent"):
        load_decoder(shallow, backend=backend).forward([segment])


def test_running_out_of_memory_is_explained(backend, shallow, monkeypatch):
    model = load_decoder(shallow, backend=backend)

    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.Tensor, "new_zeros", fail)
    with pytest.raises(ModelError, match="GPU's memory ran out; lower"):
        model.forward([chain(range(64), [1] * 600)])
