"""One layer of attention against `reference`, and against itself in other batches."""

import random
from dataclasses import dataclass, field, replace
from functools import cache

import pytest
import torch

from sooner.backends.base import AttentionSpec, Indexer, KvSpec, Norm, Reach, Rope, Segment
from sooner.backends.gpu import batch, sparse_attention
from sooner.backends.reference import ReferenceBackend
from sooner.cache.pages import physical_slots
from support.decoders import noise, random_parents, relative_error

TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 0.05}
PAGES, WINDOW_PAGES = (random.Random(seed).sample(range(56), 56) for seed in (0, 1))
POISON, INFINITE = 899, 898


def tree(start, tokens, parents=None, *, first_page=0, outputs=None):
    parents, outputs = parents or range(-1, len(tokens) - 1), len(tokens) if outputs is None else outputs
    return Segment(PAGES[first_page:], start, tokens, parents, outputs, WINDOW_PAGES[first_page:])


@dataclass(frozen=True, eq=False)
class Case:
    kv: KvSpec
    reach: Reach = field(default_factory=Reach)
    turned: float = 1.0
    """The share of a head that RoPE turns."""
    normed: tuple[str, ...] = ("query_norm", "key_norm")
    details: dict = field(default_factory=dict)
    reader_heads: int = 0
    """Of a second layer, which reads the cache for the outputs alone."""
    indexer: tuple[int, int, int] | None = None
    """Its heads, the tokens of a group, and the groups that it chooses."""

    def norm(self, seed):
        return Norm(1.5 + noise(self.kv.head_dim, seed=seed) / 4, 1e-6)

    def __call__(self, ops):
        kv, size = self.kv, self.kv.head_dim
        norms = {name: self.norm(seed) for seed, name in enumerate(self.normed)}
        how = replace(AttentionSpec(0, (0.8 / size**0.5,), self.reach, **norms), **self.details)
        rope = Rope(tuple(0.7**pair for pair in range(int(self.turned * size) // 2)), 1.1)
        x, rotations = ops.input(1600), ops.rotations(rope) if self.turned else None
        width = (kv.heads + kv.kv_heads * (1 + (how.projections == "keys_and_values"))) * size
        qkv = ops.columns(x, 1600 - width, width)
        if self.indexer:
            indexer = Indexer(1, *self.indexer, self.norm(5), self.norm(6))
            turns = ops.rotations(replace(rope, shift=1 - indexer.group_tokens))
            qk = ops.columns(x, 0, (indexer.heads + 1) * size)
            return [ops.sparse_attention(qkv, qk, rotations, turns, how, indexer)]
        attended = ops.attention(qkv, rotations, how)
        if self.reader_heads:
            queries = ops.select_outputs(ops.columns(x, 0, self.reader_heads * size))
            attended = ops.attention(queries, ops.select_outputs(rotations), replace(how, projections="none"))
        return [attended]


class Layer:
    """Token i stands for row i of some noise. The tokens before `cached` are in the cache."""

    def __init__(self, backend, case, cached):
        self.rows = noise(900, 1600)
        self.rows[POISON], self.rows[INFINITE, -1] = torch.nan, torch.inf
        self.store = backend.kv_store([case.kv, replace(case.kv, heads=0, kv_heads=1, window=0)])
        self._forward = backend.compile(case, self.store)
        self.store.allocate(len(PAGES), len(WINDOW_PAGES))
        if isinstance(backend, ReferenceBackend):
            self(tree(0, range(cached)))
        else:  # The interpreter is quicker to copy them.
            for ours, filled in zip(self.store.layers, reference(case, cached).store.layers, strict=True):
                ours.copy_(filled.flatten(1).nan_to_num(0, 0, 0))

    def __call__(self, *segments):
        rows = self.rows[[token for segment in segments for token in segment.tokens]]
        return self._forward(segments, rows)[0].cpu().clone()

    def move(self, sources, targets):
        for windowed, pages in enumerate((PAGES, WINDOW_PAGES)):
            self.store.move(physical_slots(pages, sources), physical_slots(pages, targets), windowed=bool(windowed))


@cache
def reference(case, cached):
    return Layer(ReferenceBackend(), case, cached)


RAGGED, GROUPED = KvSpec(6, 2, 20, torch.float32), KvSpec(12, 1, 32, torch.bfloat16)
CASES = {
    "ragged": Case(RAGGED),
    "grouped": Case(GROUPED),
    "heads of 128": Case(KvSpec(4, 1, 128, torch.float16)),
    "heads of 256, turned in part": Case(KvSpec(2, 1, 256, torch.float16), turned=0.25),
    "heads of 512, keys as values": Case(
        KvSpec(2, 1, 512, torch.float16),
        normed=("query_norm", "key_norm", "value_norm"),
        details={"projections": "keys_as_values"},
    ),
    "more heads than a tile": Case(KvSpec(36, 1, 16, torch.float32), turned=0, normed=()),
    "window": Case(replace(RAGGED, window=200), Reach(200), normed=("key_norm",)),
    "short window": Case(replace(GROUPED, window=3), Reach(3), normed=("query_norm",)),
    "sinks": Case(replace(RAGGED, window=70), Reach(70), details={"sinks": 4 + 3 * noise(6)}),
    "growing scores": Case(RAGGED, normed=("value_norm",), details={"scales": (0.1, 0.3, 0.6), "scale_period": 128}),
    "later start": Case(RAGGED, Reach(0, 1)),
    "looks ahead": Case(GROUPED, Reach(0, 0, True)),
    "looks ahead in a window": Case(RAGGED, Reach(3, 0, True)),
    "reader": Case(KvSpec(2, 1, 16, torch.float16), reader_heads=14),
    "sparse": Case(RAGGED, turned=0.5, indexer=(12, 4, 9)),
    "sparse from a later start": Case(KvSpec(18, 1, 16, torch.float32), Reach(0, 1), indexer=(3, 3, 85)),
    "sparse, with ties": Case(RAGGED, indexer=(1, 2, 100)),
}


@pytest.mark.parametrize("name", CASES)
def test_attention_matches_the_reference(backend, name):
    case = CASES[name]
    parents = None if case.reach.looks_ahead else random_parents(random.Random(1), 9)
    segments = [tree(254, range(300, 309), parents, outputs=7), tree(0, range(400, 404), first_page=40, outputs=1)]
    if case.reach.first_position:
        segments.pop()
    ours = Layer(backend, case, 254)(*segments)
    assert relative_error(ours, reference(case, 254)(*segments)) < TOLERANCES[case.kv.dtype]


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("name", ["grouped", "window", "short window", "sinks", "reader", "sparse from a later start"])
def test_attention_gives_the_same_bits_however_it_is_batched(backend, name, monkeypatch):
    layer, start, text = Layer(backend, CASES[name], 766), 766, list(range(800, 804))
    expected = torch.cat([layer(tree(position, [token])) for position, token in enumerate(text, start)])

    # Each true token stands after a poisoned sibling, and the path crosses into a new run of keys.
    guesses = tree(start, [token for good in text for token in (POISON, good)], [n - 1 - n % 2 for n in range(8)])
    for spare in (batch.SPARE_PARTIALS, 8, 0):  # With room for every run's sum, for some, and for none.
        monkeypatch.setattr(batch, "SPARE_PARTIALS", spare)
        monkeypatch.setattr(sparse_attention, "MOST_FANNED_ROWS", spare)
        backend.drop_graphs()
        in_chunk = layer(tree(0, [1, 2], first_page=52), tree(start, [*text, INFINITE]))[2:]
        assert torch.equal(in_chunk[:-1], expected)
        assert in_chunk[-1].isnan().any()
        if spare != 8:
            assert torch.equal(layer(guesses)[1::2], expected)
    layer.move(range(start + 1, start + 6, 2), range(start, start + 3))
    assert torch.equal(layer(tree(start + 3, text[3:])), expected[3:])


def test_a_window_reads_no_page_that_it_has_passed(backend):
    layer = Layer(backend, CASES["sinks"], 254)
    expected = layer(step := tree(254, [300]))
    layer.store.layers[0][physical_slots(WINDOW_PAGES, range(255 - 70))] = torch.nan
    assert torch.equal(layer(step), expected)
    with pytest.raises(ValueError, match="outside the cache"):
        layer(step._replace(window_pages=[len(WINDOW_PAGES)] * 16))


def test_a_tree_reads_a_long_text_once_and_in_parallel():
    def jobs(*segments):
        table = batch.describe_batch(segments, 16, 1, [1]).table
        listed = torch.tensor(table[table[batch.JOBS_AT.value] :]).view(-1, batch.JOB_FIELDS.value)
        return (listed[:, batch.END.value] - listed[:, batch.BEGIN.value])[listed[:, batch.FIRST_ROW.value] < 16]

    length, pages = 100_000, [0] * 7000
    guesses, chunk = Segment(pages, length, [0] * 16, [-1] * 16, 16), Segment.chain(pages, 50_000, [0] * 2048, 1)
    for reads in (jobs(guesses), jobs(guesses, chunk)):
        assert reads.max() == batch.SPLIT
        assert reads.sum() < 1.05 * length
