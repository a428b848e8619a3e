"""Each family's logits keep their bits, whatever the batch, chunks, threads, cache hits, preemptions and guesses."""

import random
from dataclasses import replace
from functools import partial

import pytest

from sooner import SamplingParams
from sooner.cache.windows import window_span
from sooner.drafters.neural.draft_model import DraftModel
from sooner.drafters.neural.recurrent_draft_model import RecurrentDraftModel
from sooner.text.tokenizer import Tokenizer
from support.decoders import load_decoder
from support.engines import Adversary, Oracle, Rig

PROMPT = random.Random(0).sample(range(256), 200)
JOBS = [
    (PROMPT, SamplingParams(temperature=0, seed=1, max_tokens=60)),
    (PROMPT[:35], SamplingParams(temperature=0.5, top_p=0.9, seed=2, max_tokens=150)),
    (PROMPT[50:83], SamplingParams(temperature=1.0, seed=3, max_tokens=30)),
    (PROMPT[:1], SamplingParams(temperature=1.0, seed=4, max_tokens=120)),
]


class Subject:
    """Plain decoding keeps every page. All other runs give back those that a window has passed."""

    def __init__(self, folder, weights, kv_cache_dtype):
        self.load = partial(load_decoder, folder, weights, kv_cache_dtype=kv_cache_dtype)
        self.model, self.tokenizer = self.load(), Tokenizer.from_folder(folder)
        rig = Rig(self.model, self.tokenizer)
        self.plain = rig.run_alone([(prompt, replace(params, cache_salt=str(params.seed))) for prompt, params in JOBS])
        self.traces = [rig.trace(reply) for reply in self.plain]

    def rig(self, *drafters, model=None, window_pages=128, **options):
        window_pages *= bool(self.model.window)
        return Rig(model or self.model, self.tokenizer, drafters, window_pages=window_pages, **options)

    def check(self, rig):
        replies = rig.run(JOBS)
        assert [rig.trace(reply) for reply in replies] == self.traces
        assert rig.faults == 0
        return [reply.stats for reply in replies]


@pytest.fixture(scope="session", params=[("float32", "auto"), ("int8", "auto"), ("int4", "int8")], ids="-".join)
def subject(sample, request):
    return Subject(sample.folder, *request.param)


on_each_cache_dtype = pytest.mark.where(holds=lambda subject, **_: subject != ("int8", "auto"))
"""For tests of what becomes of pages, to which a third format of weights adds nothing."""


@pytest.mark.parametrize("chunk_size", [7, 224])
def test_batched_and_chunked(subject, chunk_size):
    subject.check(subject.rig(chunk_size=chunk_size))


def test_on_two_threads(subject):
    model = subject.load(threads=2)
    subject.check(subject.rig(Adversary(subject.plain), model=model, draft_tokens=20))


def test_under_right_and_wrong_guesses(subject):
    right = subject.check(subject.rig(Oracle(subject.plain), draft_tokens=40))
    assert all(stats.accepted_tokens > 0.9 * (stats.output_tokens - 2) for stats in right)
    wrong = subject.check(subject.rig(Oracle(subject.plain, shift=1), draft_tokens=5))
    assert all(stats.drafted_tokens > 0 == stats.accepted_tokens for stats in wrong)


@on_each_cache_dtype
def test_cached_and_drafting_for_itself(subject):
    kind = RecurrentDraftModel if subject.model.state_bytes else DraftModel
    rig = subject.rig(kind(subject.load()), draft_tokens=6)
    short = subject.check(rig)[2]
    assert short.accepted_tokens > short.output_tokens / 2
    rig.verifier.rows.clear()
    assert [stats.cached_tokens for stats in subject.check(rig)] == [192, 32, 32, 0]


@on_each_cache_dtype
def test_preempted(subject):
    def preemptions(**room):
        rig = subject.rig(Adversary(subject.plain), draft_tokens=6, chunk_size=25, **room)
        return sum(stats.preemptions for stats in subject.check(rig))

    assert preemptions(pages=17) > 0
    if window := subject.model.window:
        assert any(preemptions(window_pages=window_span(window, 25) + spare) for spare in range(4))
