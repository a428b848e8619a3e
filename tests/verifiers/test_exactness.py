"""Each lossless verifier keeps the joint distribution, and the same check catches broken ones."""

import pytest
import torch

from sooner import Drafter, DraftTree, SamplingParams
from sooner.drafters.neural.draft_model import DraftModel
from sooner.drafters.neural.tree_builder import fixed_shape
from sooner.sampling import GreedyProcessor, MultinomialProcessor, NucleusProcessor, TopKNucleusProcessor, TopKProcessor
from sooner.testing import check_drafter, check_verifier
from sooner.testing.toy import ChainModel, RankedGuesser, run_toy
from sooner.tree import ROOT
from sooner.verifiers import (
    BlockVerifier,
    MatchVerifier,
    RejectionVerifier,
    Stream,
    SyntheticVerifier,
    Verdict,
    Verifier,
)

LOSSLESS = [MatchVerifier, RejectionVerifier, BlockVerifier]
FILTERS = [TopKProcessor(0.8, 3), NucleusProcessor(1.5, 0.8), TopKNucleusProcessor(1.2, 3, 0.85)]
DRAFTS = [("wrong", "sampled chain"), ("right", "sampled tree"), ("tree", "perfect samples")]


def class_name(value):
    return type(value).__name__


@pytest.mark.parametrize("verifier", LOSSLESS)
@pytest.mark.parametrize("processor", [GreedyProcessor(), MultinomialProcessor(1.3)], ids=class_name)
def test_each_kind_of_draft(verifier, processor):
    speeds = check_verifier(verifier(), SamplingParams(logits_processor=processor), tokens=1400)
    assert speeds["wrong"] < speeds["right"]
    assert speeds["perfect samples"] > (1.2 if verifier is MatchVerifier else 4.9)


@pytest.mark.parametrize("verifier", LOSSLESS)
@pytest.mark.parametrize("processor", FILTERS, ids=class_name)
def test_each_filter(verifier, processor):
    """A Latin square: each kind of draft meets each verifier and each filter."""
    drafts = DRAFTS[(LOSSLESS.index(verifier) + FILTERS.index(processor)) % 3]
    params = SamplingParams(logits_processor=processor)
    check_verifier(verifier(), params, drafts=drafts, tokens=1400)


@pytest.mark.parametrize("verifier", [RejectionVerifier, BlockVerifier])
@pytest.mark.parametrize("processor", FILTERS, ids=class_name)
def test_a_filter_applies_to_drafts_too(verifier, processor):
    params = SamplingParams(logits_processor=processor)
    assert check_verifier(verifier(), params, drafts=["perfect samples"], tokens=480)["perfect samples"] > 4.9


@pytest.mark.parametrize("verifier", LOSSLESS)
def test_twenty_thousand_samples_with_top_k(verifier):
    drafts = ["sampled tree" if verifier.takes_sampled_trees else "sampled chain"]
    assert (
        check_verifier(verifier(), SamplingParams(top_k=3), drafts=drafts, vocab_size=8, tokens=20_000)[drafts[0]] > 1.2
    )


def test_blocks_and_trees_accept_more_than_rejection_on_a_chain():
    def steps(verifier, branches):
        drafter = DraftModel(ChainModel(4, seed=3), branches=branches, samples=True)
        jobs = [SamplingParams(seed=seed, max_tokens=200) for seed in range(12)]
        return sum(reply.stats.steps for reply in run_toy(ChainModel(4, seed=0), [drafter], verifier, 9, jobs)[0])

    assert max(steps(BlockVerifier(), False), steps(RejectionVerifier(), True)) < 0.97 * steps(
        RejectionVerifier(), False
    )


class SharedNoise(RejectionVerifier):
    def verify(self, claims, logits):
        for claim in claims:
            pick = type(claim.policy).pick.__get__(claim.policy)
            claim.policy.pick = lambda weights, stream, *place, pick=pick: pick(weights, Stream.DRAFT, *place)
        return super().verify(claims, logits)


class NoResidual(RejectionVerifier):
    def _residual(self, p, q):
        return p


class Resampling(MatchVerifier):
    def verify(self, claims, logits):
        verdicts = super().verify(claims, logits)
        for claim, verdict in zip(claims, verdicts, strict=True):
            node = verdict.path[-1] if verdict.path else ROOT
            verdict.tokens[-1] = claim.redraw(claim.probs(logits, node), node)
        return verdicts


class CutByToken(RejectionVerifier):
    """Does not bother with a chain that begins with an unlikely draw."""

    def verify(self, claims, logits):
        kept = [
            claim._replace(tree=DraftTree()) if claim.tree and claim.tree.probs[0] < 0.45 else claim for claim in claims
        ]
        return super().verify(kept, logits)


@pytest.mark.parametrize(
    ("verifier", "draft"),
    [
        (SharedNoise, "sampled chain"),
        (NoResidual, "sampled chain"),
        (Resampling, "right"),
        (CutByToken, "sampled chain"),
    ],
)
def test_a_broken_verifier_is_caught(verifier, draft):
    with pytest.raises(AssertionError, match="biased"):
        check_verifier(verifier(), drafts=[draft])


def test_an_impossible_verdict_fails_its_request():
    class Sloppy(Verifier):
        def verify(self, claims, logits):
            return [Verdict([0], [1, 1]) for _ in claims]

    with pytest.raises(AssertionError, match="no path of the tree"):
        check_verifier(Sloppy())


@pytest.mark.parametrize(
    ("settings", "mean"), [({"length": 3}, 3), ({"length": 2.4}, 2.4), ({"rates": [0.8, 0.3]}, 2.1)]
)
def test_synthetic_accepts_at_its_rates_and_says_so(settings, mean, caplog):
    model = ChainModel(4, seed=0)
    jobs = [SamplingParams(seed=seed, max_tokens=400) for seed in range(8)]
    replies, _ = run_toy(model, [RankedGuesser(model, [-1])], SyntheticVerifier(**settings), 4, jobs)
    assert sum(reply.stats.tokens_per_step for reply in replies) / 8 == pytest.approx(mean, abs=0.06)
    assert "MEANINGLESS" in caplog.text


@pytest.mark.parametrize(("nodes", "depth", "branches"), [(1, 1, True), (12, 3, True), (5, 9, False), (9, 2, False)])
def test_a_sampled_shape_keeps_its_limits(nodes, depth, branches):
    shape = fixed_shape(nodes, depth, branches)
    assert sum(shape.values()) == (nodes if branches else min(nodes, depth))
    assert max(map(len, shape)) < depth


class Uniform(Drafter):
    samples = True

    def __init__(self, lies=False, extra=0):
        self.lies, self.extra = lies, extra

    def draft(self, contexts):
        trees = [DraftTree() for _ in contexts]
        for context, tree in zip(contexts, trees, strict=True):
            context.sample_children(tree, ROOT, torch.full((8,), 1 / 8).numpy(), 2 + self.extra)
            if self.lies:
                tree.proposals[ROOT] = torch.arange(8.0).softmax(0).numpy()
        return trees


def test_authors_can_check_their_drafters():
    assert check_drafter(Uniform, tokens=3000) > 1.1
    assert check_drafter(lambda: DraftModel(ChainModel(8, seed=0), samples=True), tokens=3000) > 1.1
    with pytest.raises(AssertionError, match="biased"):
        check_drafter(lambda: Uniform(lies=True), tokens=3000)
    with pytest.raises(AssertionError, match="failed"):
        check_drafter(lambda: Uniform(extra=4), tokens=300)


def test_options_that_the_check_does_not_model_raise_no_false_alarm():
    check_verifier(BlockVerifier(), SamplingParams(presence_penalty=1, logit_bias={1: 2}), drafts=["right"], tokens=960)
