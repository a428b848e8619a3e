"""Tokens and logits are bit-identical whatever the drafter, batch, chunks, threads, cache hits and preemptions."""

import random
from dataclasses import replace

import pytest

from sooner.backends.variants import VARIANT_VARIABLE, variant_names
from sooner.drafters.neural.draft_model import DraftModel
from sooner.sampling.params import SamplingParams
from sooner.speculation.draft_choices import read_draft_option
from sooner.text.tokenizer import Tokenizer
from support.decoders import load_decoder
from support.engines import Adversary, Rig

DRAFTERS = ["ngram", "suffix", "recycle", "prediction", "auto", "model", "adversary"]
BUSHIEST = [("auto", None), ("model", 5), ("adversary", None)]
SUBJECTS = (
    [("smollm", weights, variant_names()[0]) for weights in ("auto", "int8")]
    + [("tiny", weights, variant) for variant in variant_names() for weights in ("auto", "int8", "int4", "float32")]
    + [("tiny", "int16", variant_names()[0])]
)


def smollm_jobs(tokenizer):
    refrain = tokenizer.encode("red fish, blue fish, old fish, " * 3 + "red fish,")
    story = tokenizer.encode("Once upon a time, in a small village by the sea, there lived an old fisherman who")
    return [
        (refrain, SamplingParams(temperature=0, seed=1, max_tokens=20)),
        (refrain[:18], SamplingParams(temperature=0.7, top_p=0.9, seed=2, max_tokens=20)),
        (story, SamplingParams(temperature=1.0, top_k=50, seed=3, max_tokens=20)),
    ]


def tiny_jobs():
    rng = random.Random(0)
    # A random model repeats nothing on purpose, so the long prompt gives look-ups every token to match.
    prompt = rng.sample(range(256), 200)
    return [
        (prompt, SamplingParams(temperature=0, seed=1, max_tokens=120)),
        (prompt[:18], SamplingParams(temperature=0.3, top_p=0.9, seed=2, max_tokens=120)),
        (prompt[50:83], SamplingParams(temperature=1.0, top_k=50, seed=3, max_tokens=40)),
        (prompt[:1], SamplingParams(temperature=0, seed=4, max_tokens=120)),
    ]


class Subject:
    """A model, some requests, and what plain decoding makes of each alone."""

    def __init__(self, folder, weights, is_tiny):
        self.folder, self.weights = folder, weights
        self.tokenizer = Tokenizer.from_folder(folder)
        self.model, self._draft = load_decoder(folder, weights), load_decoder(folder, "int8")
        jobs = tiny_jobs() if is_tiny else smollm_jobs(self.tokenizer)
        self.plain, self._traces = [], []
        for job in jobs:
            rig = self.rig()
            self.plain += rig.run([job])
            self._traces.append(rig.trace(self.plain[-1]))
        self.jobs = [
            (prompt, replace(params, prediction=[*reply.token_ids[:9], 5, *reply.token_ids[10:]]))
            for (prompt, params), reply in zip(jobs, self.plain, strict=True)
        ]

    def rig(self, *names, model=None, **options):
        drafters = [drafter for name in names for drafter in self._drafters(name)]
        return Rig(model or self.model, self.tokenizer, drafters, **options)

    def check(self, rig, replies):
        assert [rig.trace(reply) for reply in replies] == self._traces
        assert [reply.text for reply in replies] == [reply.text for reply in self.plain]
        assert rig.faults == 0
        return [reply.stats for reply in replies]

    def _drafters(self, name):
        if name == "model":
            return [DraftModel(self._draft)]
        if name == "adversary":
            return [Adversary(self.plain)]
        return read_draft_option("ngram:min=1" if name == "ngram" else name).drafters


@pytest.fixture(scope="module", params=SUBJECTS, ids="-".join)
def subject(request):
    name, weights, variant = request.param
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(VARIANT_VARIABLE, variant)
        yield Subject(request.getfixturevalue(f"{name}_folder"), weights, is_tiny=name == "tiny")


def test_a_plain_batch(subject):
    rig = subject.rig()
    subject.check(rig, rig.run(subject.jobs))


def covers_drafter(subject, drafter, draft_tokens):
    """Weights and kernels see only a tree's shape, so each model meets all drafters once, and else the bushiest."""
    is_first = subject[1:] == ("auto", variant_names()[0])
    return (is_first and (subject[0] == "tiny" or draft_tokens is None)) or (drafter, draft_tokens) in BUSHIEST


@pytest.mark.where(holds=covers_drafter)
@pytest.mark.parametrize("draft_tokens", [None, 5], ids=["planned", "fixed"])
@pytest.mark.parametrize("drafter", DRAFTERS)
def test_each_drafter(subject, drafter, draft_tokens):
    rig = subject.rig(drafter, draft_tokens=draft_tokens)
    assert sum(stats.accepted_tokens for stats in subject.check(rig, rig.run(subject.jobs))) > 0


def test_scattered_branches_alone(subject, monkeypatch):
    paths, keep = [], subject.model.keep
    monkeypatch.setattr(subject.model, "keep", lambda kept: (paths.extend(path.nodes for path in kept), keep(kept)))
    rig = subject.rig("adversary", draft_tokens=20)
    assert all(stats.accepted_tokens for stats in subject.check(rig, rig.run_alone(subject.jobs)))
    assert any(len(path) > 2 and path[-1] - path[0] >= len(path) for path in paths)


@pytest.mark.parametrize("chunk_size", [1, 7, 16])
def test_chunk_sizes(subject, chunk_size):
    rig = subject.rig("prediction", draft_tokens=6, chunk_size=chunk_size)
    subject.check(rig, rig.run(subject.jobs))


@pytest.mark.parametrize("threads", [2, 3])
def test_thread_counts(subject, threads):
    model = load_decoder(subject.folder, subject.weights, threads=threads)
    rig = subject.rig("prediction", "adversary", model=model, draft_tokens=10, threads=threads)
    subject.check(rig, rig.run(subject.jobs))


def test_prefix_hits(subject):
    rig = subject.rig("adversary", "model", draft_tokens=8)
    rig.run(subject.jobs)
    rig.verifier.rows.clear()
    for stats in subject.check(rig, rig.run(subject.jobs)):
        assert stats.cached_tokens == (stats.prompt_tokens - 1) // 16 * 16
    # These hits reach into pages that were filled by moving accepted guesses.
    plain = subject.plain[1]
    expected = rig.trace(plain)[-3:]
    [reply] = rig.run([(plain.prompt_token_ids + plain.token_ids[:-3], replace(subject.jobs[1][1], max_tokens=3))])
    assert reply.stats.cached_tokens > len(plain.prompt_token_ids)
    assert rig.trace(reply) == expected


@pytest.mark.parametrize("drafters", [(), ("adversary", "model")], ids=["plain", "drafted"])
def test_preemption(subject, drafters):
    longest = max(len(prompt) + params.max_tokens for prompt, params in subject.jobs)
    rig = subject.rig(*drafters, draft_tokens=6, pages=longest // 16 + 1)
    assert sum(stats.preemptions for stats in subject.check(rig, rig.run(subject.jobs))) > 0
