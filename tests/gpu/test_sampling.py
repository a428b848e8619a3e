"""The device's sampler and verifiers against the CPU's, and against the distribution that they must keep."""

import random

import pytest
import torch
import triton
import triton.language as tl

from sooner import SamplingParams
from sooner.backends.gpu.draws import gumbel, noise_bits
from sooner.sampling import noise
from sooner.sampling.policy import Policy
from sooner.sampling.sampler import UNDRAWABLE, Draw, Sampler
from sooner.tree import ROOT, DeviceProposals, DraftTree
from sooner.verifiers import MatchVerifier, RejectionVerifier, SyntheticVerifier
from sooner.verifiers.base import Claim

FILTERS = [(0, 1, 0), (5, 1, 0), (300, 1, 0), (0, 0.6, 0), (0, 0, 0), (0, 1, 0.05), (40, 0.9, 0.02)]


def random_logits(rows, width, seed=0):
    return 3 * torch.randn(rows, width, generator=torch.Generator().manual_seed(seed))


@triton.jit
def write_noise(draw, bits, gumbels):
    tokens = tl.arange(0, 1024)
    drawn = noise_bits(draw, tokens)
    tl.store(bits + tokens, drawn.to(tl.int64))
    tl.store(gumbels + tokens, gumbel(drawn))


@pytest.mark.parametrize("key", [0, 2**64 - 1, 0x8000000180000002])
def test_the_noise_is_the_cpus(sampler, device, key):
    bits, gumbels = torch.zeros(1024, dtype=torch.int64, device=device), torch.zeros(1024, device=device)
    write_noise[(1,)](sampler._table(gumbels[None], [Draw(0, 1.0, key=key)]), bits, gumbels)
    assert torch.equal(bits.cpu(), noise.noise_bits(key, 1024))
    torch.testing.assert_close(gumbels.cpu().double(), noise.gumbel(bits.cpu()), atol=2e-3, rtol=1e-5)


@pytest.mark.parametrize("has_ties", [False, True])
def test_filters_draws_and_ranks_are_the_cpus(sampler, device, has_ties):
    logits = random_logits(2, 9001)
    logits = logits.round() if has_ties else logits
    logits[1, ::3] = -torch.inf
    draws = [Draw(key % 2, 0.7 + key % 3, *filters, key * 2**60) for key, filters in enumerate(FILTERS)]
    _, probs = sampler.sample_ahead(logits.to(device), draws, 9010)
    kept = torch.from_numpy(Sampler().filter(logits, draws)) / torch.tensor([[draw.temperature] for draw in draws])
    assert torch.equal(probs.cpu()[:, :9001] > 0, kept > -torch.inf)
    torch.testing.assert_close(probs.cpu(), torch.nn.functional.pad(kept.softmax(1), (0, 9)), atol=1e-6, rtol=1e-4)
    assert sampler.reveal()[0] == Sampler().draw(logits, draws)

    draws.append(Draw(0))
    assert sampler.draw(logits.to(device), draws) == Sampler().draw(logits, draws)
    for ours, expected in zip(
        *(one.rank(logits.to(device), draws, 4, 1.25) for one in (sampler, Sampler())), strict=True
    ):
        assert ours[0] == expected[0]
        assert ours[1] == pytest.approx(expected[1], rel=1e-3)


@pytest.mark.parametrize("draw", [Draw(0), Draw(0, 1.0, 3, 0.5)])
def test_rows_with_little_or_nothing_to_draw(sampler, device, draw):
    logits = random_logits(4, 5000)
    logits[0, 4999], logits[1, 3], logits[2:] = torch.nan, torch.inf, -torch.inf
    logits[3, 4500] = 0
    draws = [draw._replace(row=row) for row in range(4)]
    assert sampler.draw(logits.to(device), draws) == [UNDRAWABLE] * 3 + [4500]
    assert sampler.rank(logits.to(device), draws, 2, 1.0) == [([], [])] * 3 + [([4500], [1.0])]


def claims_for(sampler, trees, options):
    rows = [sum(len(tree) + 1 for tree in trees[:index]) for index in range(len(trees))]
    policies = [
        Policy(SamplingParams(**options[seed % len(options)]), seed, [0], sampler, 4) for seed in range(len(trees))
    ]
    return [Claim(tree, row, 1, policy) for tree, row, policy in zip(trees, rows, policies, strict=True)]


@pytest.fixture
def transfers(sampler, monkeypatch):
    download, calls = sampler._download, []
    monkeypatch.setattr(sampler, "_download", lambda *vectors: calls.append(1) or download(*vectors))
    return calls


@pytest.mark.parametrize("make_verifier", [MatchVerifier, lambda: SyntheticVerifier(rates=[0.7, 0.4])])
def test_trees_are_verified_as_on_the_cpu_with_one_transfer(sampler, device, transfers, make_verifier):
    rng, trees = random.Random(0), [DraftTree() for _ in range(12)]
    for tree in trees[1:]:
        for parent, token in ((rng.randrange(ROOT, len(tree)), rng.randrange(2)) for _ in range(8)):
            if (parent, token) not in tree.children():
                tree.add(token, parent, 1.0)
    logits = random_logits(sum(len(tree) + 1 for tree in trees), 4) + torch.tensor([5, 5, 0, 0])
    options = [{"temperature": 0}, {"temperature": 2}, {"top_k": 2}, {"frequency_penalty": 1.0}]
    expected = make_verifier().verify(claims_for(Sampler(), trees, options), logits)
    assert make_verifier().verify(claims_for(sampler, trees, options), logits.to(device)) == expected
    assert max(len(verdict.path) for verdict in expected) >= 2
    assert len(transfers) == 1


def test_chains_are_rejected_as_on_the_cpu_with_one_transfer(sampler, device, transfers):
    logits = random_logits(24 * 4, 4) / 3
    laws = (logits + random_logits(24 * 4, 4, seed=1) / 3).softmax(1)
    tokens = laws.multinomial(1, generator=torch.Generator().manual_seed(0)).flatten().tolist()
    logits[5] = torch.nan

    def verdicts(sampler, kind, move):
        chains = [DraftTree.chain(tokens[first : first + 3]) for first in range(0, 96, 4)]
        for index, chain in enumerate(chains):
            chain.proposals = kind({parent: move(laws[4 * index + 1 + parent]) for parent in chain.parents})
        claims = claims_for(sampler, chains, [{"temperature": 1}, {"temperature": 0.7, "top_k": 3}])
        return RejectionVerifier().verify(claims, logits.to(device))

    expected = verdicts(Sampler(), dict, torch.Tensor.numpy)
    assert verdicts(sampler, DeviceProposals, lambda row: row.to(device)) == expected
    assert {len(verdict.path) for verdict in expected} == {0, 1, 2, 3}
    assert len(transfers) == 1
