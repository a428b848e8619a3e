"""One request's or drafter's trouble stays its own."""

import math

import pytest
import torch

from sooner.drafters.base import Drafter
from sooner.drafters.neural.draft_model import DraftModel
from sooner.sampling.params import SamplingParams
from sooner.speculation import fault_isolation
from sooner.speculation.draft_choices import read_draft_option
from sooner.tree import DraftTree
from support.decoders import load_decoder
from support.engines import Oracle
from support.tiny import VOCAB_SIZE

JOBS = [([*range(40), seed], SamplingParams(seed=seed, max_tokens=21)) for seed in range(3)]
NONSENSE = {
    "no tree": None,
    "a list": [1, 2],
    "large token": DraftTree([VOCAB_SIZE], [-1], [0.5]),
    "negative token": DraftTree([-1], [-1], [0.5]),
    "fractional token": DraftTree([1.5], [-1], [0.5]),
    "own parent": DraftTree([1], [0], [0.5]),
    "ragged": DraftTree([1, 2], [-1], [0.5]),
    "NaN": DraftTree([1, 2], [-1, 0], [0.5, math.nan]),
}


@pytest.fixture(scope="module")
def plain(tiny_rig):
    return tiny_rig().run(JOBS)


def tokens(replies):
    return [reply.token_ids for reply in replies]


class Scripted(Drafter):
    def __init__(self, answer):
        self._answer = answer

    def draft(self, contexts):
        return self._answer(contexts)


def assert_reported_and_skipped(tiny_rig, plain, drafter, caplog):
    replies = tiny_rig(drafter, Oracle(plain), draft_tokens=4).run(JOBS)
    assert tokens(replies) == tokens(plain)
    assert all(reply.stats.accepted_by == {"Oracle": 16} for reply in replies)
    assert 1 <= caplog.text.count("drafter Scripted failed") <= 2


@pytest.mark.parametrize("kind", NONSENSE)
def test_nonsense_trees(tiny_rig, plain, kind, caplog):
    assert_reported_and_skipped(tiny_rig, plain, Scripted(lambda batch: [NONSENSE[kind]] * len(batch)), caplog)


@pytest.mark.parametrize("answer", [None, [], [DraftTree()] * 9], ids=["none", "too few", "too many"])
def test_nonsense_answers(tiny_rig, plain, answer, caplog):
    assert_reported_and_skipped(tiny_rig, plain, Scripted(lambda batch: answer), caplog)


@pytest.mark.parametrize("method", ["draft", "backlog", "observe", "release"])
def test_drafters_that_raise(tiny_rig, plain, method, caplog):
    drafter = Scripted(lambda batch: [DraftTree()] * len(batch))
    setattr(drafter, method, lambda *arguments: 1 / 0)
    assert_reported_and_skipped(tiny_rig, plain, drafter, caplog)
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("draft_tokens", [None, 4])
def test_untidy_trees_are_put_in_order(tiny_rig, plain, draft_tokens):
    """Twins, children surer than their parents, and far more nodes than were asked for."""
    untidy = DraftTree([1, 1, 2, 2, *[3] * 600], [-1, -1, 0, 1, *range(3, 603)], [0.0, 0.1, 7.0, 0.9, *[1.0] * 600])
    rig = tiny_rig(Scripted(lambda batch: [untidy] * len(batch)), draft_tokens=draft_tokens)
    assert tokens(rig.run(JOBS)) == tokens(plain)


def test_a_draft_model_that_overflows(tiny_rig, tiny_folder, plain, caplog):
    model = load_decoder(tiny_folder)
    forward = model.forward
    model.forward = lambda segments: forward(segments).fill_(torch.nan)
    assert tokens(tiny_rig(DraftModel(model), draft_tokens=4).run(JOBS)) == tokens(plain)
    assert caplog.text.count("not finite") == 1


@pytest.mark.parametrize("good_tokens", range(7))
def test_nan_from_the_target_fails_one_request_of_three(tiny_rig, plain, good_tokens):
    rig = tiny_rig(Oracle(plain), *read_draft_option("auto").drafters, draft_tokens=4)
    verify = rig.verifier.verify

    def verify_poisoned(claims, logits):
        for claim in claims:
            for row, depth in enumerate([0, *claim.tree.depths()], claim.first_row):
                if claim.policy.seed == 1 and claim.position + depth == 41 + good_tokens:
                    logits[row, 5] = torch.nan
        return verify(claims, logits)

    rig.verifier.verify = verify_poisoned
    replies = rig.run(JOBS)
    assert [reply.finish_reason for reply in replies] == ["length", "error", "length"]
    assert "not finite" in replies[1].error
    assert tokens(replies) == [plain[0].token_ids, plain[1].token_ids[:good_tokens], plain[2].token_ids]
    assert rig.faults == 0


@pytest.mark.parametrize("stage", ["forward", "keep"])
def test_an_interrupted_step_leaves_the_engine_usable(tiny_rig, tiny_folder, plain, stage, monkeypatch):
    def interrupt(argument):
        raise KeyboardInterrupt

    rig = tiny_rig(DraftModel(load_decoder(tiny_folder)), draft_tokens=1, max_batch=2)
    requests = [rig.add(*job) for job in JOBS]
    for _ in range(4):
        rig.step()
    with monkeypatch.context() as patch:
        patch.setattr(rig.engine.model, stage, interrupt)
        with pytest.raises(KeyboardInterrupt):
            rig.step()
    assert [request.reply.finish_reason for request in requests] == ["error"] * 3
    replies = rig.run(JOBS)
    assert tokens(replies) == tokens(plain)
    assert all(reply.stats.tokens_per_step == 2 for reply in replies)


def test_an_abort_may_overtake_its_request(tiny_rig, plain):
    rig = tiny_rig()
    neighbour, aborted = rig.add(*JOBS[0]), rig.engine.prepare(*JOBS[1])
    rig.engine.abort(aborted)
    rig.step()
    rig.engine.add(aborted)
    rig.drain()
    assert (aborted.reply.finish_reason, aborted.reply.token_ids) == ("abort", [])
    assert neighbour.reply.token_ids == plain[0].token_ids


@pytest.mark.parametrize("is_misread", [False, True])
def test_a_draft_model_that_never_guesses_right_is_reported(tiny_rig, model, plain, caplog, monkeypatch, is_misread):
    monkeypatch.setattr(fault_isolation, "TRIAL_STEPS", 12)
    drafter = DraftModel(load_decoder(model), "twin")
    if is_misread:
        drafter.draft = lambda contexts: [DraftTree([257], [-1], [0.9])] * len(contexts)
    assert tokens(tiny_rig(drafter, draft_tokens=2).run(JOBS)) == tokens(plain)
    assert caplog.text.count("drafter twin almost never guesses right") == is_misread
