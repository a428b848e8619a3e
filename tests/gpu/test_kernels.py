"""The forward pass's kernels against `reference`, and against themselves in other batches."""

import random

import pytest
import torch

from sooner.backends.base import AttentionSpec, KvSpec, Norm, Reach, Rope, Segment
from sooner.backends.gpu import batch, playback
from sooner.backends.reference import ReferenceBackend
from sooner.errors import ModelError
from sooner.models.base import KeptPath
from support.decoders import chain, load_decoder, path_to, random_parents, random_tokens, relative_error
from support.tiny import save_tiny_model

TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 0.05}
PAGES = random.Random(0).sample(range(40), 40)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def compile_pass(backend, forward, spec):
    store = backend.kv_store([spec])
    compiled = backend.compile(forward, store)
    store.allocate(len(PAGES))
    return compiled, store


class Attention:
    """One layer of attention over given queries, keys and values, whose first `cached` rows are only cached."""

    def __init__(self, backend, spec, reach, cached):
        self.spec, width = spec, (spec.heads + 2 * spec.kv_heads) * spec.head_dim
        rope = Rope(tuple(0.7**pair for pair in range(spec.head_dim // 2)), 1.1)
        query_norm, key_norm = (Norm(1.5 + noise(spec.head_dim, seed=seed) / 4, 1e-6) for seed in (1, 2))
        how = AttentionSpec(0, (0.8 / spec.head_dim**0.5,), reach, query_norm=query_norm, key_norm=key_norm)
        self.rows, kv_width = noise(600, width), 2 * spec.kv_heads * spec.head_dim

        def attend(ops):
            return [ops.attention(ops.input(width), ops.rotations(rope), how)]

        self._forward, self.store = compile_pass(backend, attend, spec)
        fill = backend.compile(lambda ops: ops.cache(ops.input(kv_width), ops.rotations(rope), how) or [], self.store)
        if isinstance(backend, ReferenceBackend):
            fill([chain(PAGES, [0] * cached)], self.rows[:cached, -kv_width:])
        else:  # The interpreter is quicker to copy most of them.
            filled = Attention(ReferenceBackend(), spec, reach, cached).store.layers[0]
            self.store.layers[0].copy_(filled.flatten(1).nan_to_num())
            fill([chain(PAGES, [0] * 3, cached - 3)], self.rows[cached - 3 : cached, -kv_width:])

    def __call__(self, *segments):
        rows = self.rows[[token for segment in segments for token in segment.tokens]]
        return self._forward(segments, rows)[0].cpu().clone()


SHAPES = {
    "ragged": KvSpec(6, 2, 20, torch.float32),
    "grouped": KvSpec(12, 1, 32, torch.bfloat16),
    "wide": KvSpec(1, 1, 256, torch.float16),
}


@pytest.mark.parametrize("reach", [Reach(), Reach(70), Reach(0, 1), Reach(0, 0, True), Reach(3, 0, True)], ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_attention_matches_the_reference(backend, shape, reach):
    parents = list(range(-1, 8)) if reach.looks_ahead else random_parents(random.Random(1), 9)
    segments = [Segment(PAGES, 253, range(300, 309), parents, 0), chain(PAGES[30:], range(400, 404))]
    if reach.first_position:
        segments.pop()
    ours, expected = (Attention(one, SHAPES[shape], reach, 253)(*segments) for one in (backend, ReferenceBackend()))
    assert relative_error(ours, expected) < TOLERANCES[SHAPES[shape].dtype]


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("reach", [Reach(), Reach(200)], ids=str)
@pytest.mark.parametrize("shape", ["ragged", "grouped"])
def test_attention_gives_the_same_bits_however_it_is_batched(backend, shape, reach, monkeypatch):
    attention, start, text = Attention(backend, SHAPES[shape], reach, 509), 509, list(range(520, 526))
    expected = torch.cat([attention(chain(PAGES, [token], position)) for position, token in enumerate(text, start)])
    attention.rows[599] = torch.nan
    attention.rows[598, -1] = torch.inf

    # Each true token stands after a poisoned sibling, and the path crosses into a new run of keys.
    tokens = [token for good in text for token in (599, good)]
    tree = Segment(PAGES, start, tokens, [node - 1 - node % 2 for node in range(12)], 0)
    for spare in (batch.SPARE_PARTIALS, 0):
        monkeypatch.setattr(batch, "SPARE_PARTIALS", spare)
        in_chunk = attention(chain(PAGES[36:], [1, 2]), chain(PAGES, [*text, 598], start))[2:]
        assert torch.equal(in_chunk[:-1], expected)
        assert in_chunk[-1].isnan().any()
        assert torch.equal(attention(tree)[1::2], expected)
    attention.store.move(
        *([PAGES[slot // 16] * 16 + slot % 16 for slot in slots] for slots in (range(510, 520, 2), range(509, 514)))
    )
    assert torch.equal(attention(chain(PAGES, text[5:], start + 5)), expected[5:])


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
