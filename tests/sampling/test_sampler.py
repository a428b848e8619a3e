import numpy as np
import pytest
import torch
from scipy import stats
from transformers import TopKLogitsWarper, TopPLogitsWarper

from sooner.sampling.noise import gumbel, noise_bits
from sooner.sampling.params import SamplingParams
from sooner.sampling.policy import Policy
from sooner.sampling.sampler import UNDRAWABLE, Draw, Sampler

INF = torch.inf
SMALL = torch.tensor([[1.0, -1.0, 0.5, 2.0, 0.0, -3.0, 1.5, -0.5]])


@pytest.fixture
def sampler(variant):
    return Sampler()


def random_logits(rows, vocabulary, spread=3.0):
    return torch.randn(rows, vocabulary, generator=torch.Generator().manual_seed(0)) * spread


def target_draw(row, params, seed, position):
    return Policy(params, seed, [], Sampler(), 2**31).draw(row, position)


def draws(params, keys):
    return [target_draw(0, params, seed, position) for seed, position in keys]


def filtered(logits, temperature=1.0, top_k=0, top_p=1.0):
    scores = logits.double() / temperature
    scores = TopKLogitsWarper(top_k)(None, scores) if top_k > 0 else scores
    return TopPLogitsWarper(top_p)(None, scores) if top_p < 1 else scores


def drawn_set(sampler, logits, **options):
    return set(sampler.draw(logits, draws(SamplingParams(**options), [(0, position) for position in range(500)])))


@pytest.mark.parametrize("along", ["seeds", "positions"])
@pytest.mark.parametrize("options", [{}, {"temperature": 0.6, "top_k": 3}, {"temperature": 2.0, "top_p": 0.8}], ids=str)
def test_draws_follow_the_exact_distribution(sampler, options, along):
    keys = [(index, 9) if along == "seeds" else (9, index) for index in range(20_000)]
    tokens = np.array(sampler.draw(SMALL, draws(SamplingParams(**options), keys)))
    probs = filtered(SMALL, **options).softmax(dim=1)[0].numpy()
    counts, kept = np.bincount(tokens, minlength=8), probs > 0
    assert not counts[~kept].any()
    assert stats.chisquare(counts[kept], probs[kept] * len(tokens)).pvalue > 1e-3
    neighbours = stats.contingency.crosstab(tokens[::2], tokens[1::2]).count
    assert stats.chi2_contingency(neighbours).pvalue > 1e-3


@pytest.mark.parametrize("vocabulary", [5, 259, 5003])
@pytest.mark.parametrize("top_k", [-1, 1, 4, 128, 129, 1000, 2**40])
@pytest.mark.parametrize("top_p", [1e-9, 0.5, 0.95, 1.0])
def test_a_draw_is_the_noisy_argmax_after_transformers_filters(sampler, vocabulary, top_k, top_p):
    logits = random_logits(8, vocabulary)
    params = SamplingParams(temperature=1.7, top_k=top_k, top_p=top_p)
    batch = [target_draw(row, params, 3, row) for row in range(8)]
    noise = torch.stack([gumbel(noise_bits(draw.key, vocabulary)) for draw in batch])
    assert sampler.draw(logits, batch) == (filtered(logits, 1.7, top_k, top_p) + noise).argmax(dim=1).tolist()


@pytest.mark.parametrize(("top_k", "top_p"), [(7, 1.0), (128, 1.0), (129, 1.0), (0, 0.3), (0, 0.9), (200, 0.7)])
def test_filters_keep_exactly_what_transformers_keeps(sampler, top_k, top_p):
    logits = random_logits(1, 301, spread=0.3)
    tokens = sampler.draw(logits, [Draw(0, 1.0, top_k, top_p, key=key * 2**32 + key) for key in range(6000)])
    assert sorted(set(tokens)) == filtered(logits, 1.0, top_k, top_p)[0].isfinite().nonzero().flatten().tolist()


def test_min_p(sampler):
    tokens = sampler.draw(SMALL, [Draw(0, 2.0, min_p=0.5, key=key) for key in range(500)])
    assert set(tokens) == {0, 3, 6}


@pytest.mark.parametrize("tied", [[0, 1], [3, 16], [17, 33, 36], [36]])
def test_ties(sampler, tied):
    logits = torch.full((1, 37), -5.0)
    logits[0, tied] = -1.0
    assert sampler.draw(logits, [Draw(0)]) == tied[:1]
    assert sampler.rank(logits, [Draw(0)], len(tied), 1.0)[0][0] == tied
    assert drawn_set(sampler, logits, top_k=1) == set(tied)


@pytest.mark.parametrize("options", [(0.0,), (1.0,), (1.0, 3, 0.5)], ids=str)
def test_rows_that_cannot_be_drawn_from(sampler, options):
    logits = random_logits(6, 37)
    logits[0, 0], logits[1, 36], logits[2, 20], logits[3] = torch.nan, torch.nan, INF, -INF
    logits[4], logits[4, 36] = -INF, -1e30
    batch = [Draw(row, *options) for row in range(5)]
    assert sampler.draw(logits, batch) == [UNDRAWABLE] * 4 + [36]
    assert [tokens[:1] for tokens, _ in sampler.rank(logits, batch, 2, 1.0)] == [[]] * 4 + [[36]]


@pytest.mark.parametrize("options", [{}, {"top_p": 0.99}, {"top_k": 7}], ids=str)
def test_extreme_temperatures(sampler, options):
    logits = SMALL.clone()
    logits[0, 1] = -INF
    for temperature in (5e-324, 1e-40, 1e-6):
        assert drawn_set(sampler, logits, temperature=temperature, **options) == {3}
    for temperature in (1e6, 1e40, 1e299):
        assert drawn_set(sampler, logits, temperature=temperature, **options) == set(range(8)) - {1}
    assert drawn_set(sampler, torch.tensor([[-3e38, 3e38, 0.0]]), **options) == {1}


@pytest.mark.parametrize("temperature", [0.0, 0.8])
def test_rank(sampler, temperature):
    logits = random_logits(6, 300)[:, :259]
    batch = [Draw(row, temperature, key=row) for row in range(6)]
    scores = logits + temperature * torch.stack([gumbel(noise_bits(row, 259)) for row in range(6)])
    expected = (1.5 * scores).softmax(dim=1).topk(5)
    tokens, probs = zip(*sampler.rank(logits, batch, 5, 1.5), strict=True)
    assert list(tokens) == expected.indices.tolist()
    assert np.allclose(probs, expected.values, rtol=1e-3)
    assert len(sampler.rank(SMALL, [Draw(0)], 20, 1.0)[0][0]) == 8


def test_the_first_in_rank_is_the_draw_on_any_number_of_threads(sampler):
    logits = random_logits(50, 1001)
    batch = [Draw(row, 1.3, 40, 0.8, key=row) for row in range(50)]
    expected = [sampler.draw(logits, [draw])[0] for draw in batch]
    assert Sampler(3).draw(logits, batch) == expected
    assert [tokens[0] for tokens, _ in Sampler(2).rank(logits, batch, 3, 1.0)] == expected


def test_bad_arguments():
    for draw in (Draw(1), Draw(-1), Draw(0, -1.0), Draw(0, torch.nan), Draw(0, 1.0, top_p=1.5)):
        with pytest.raises(ValueError, match=r"no such row|out of range"):
            Sampler().draw(SMALL, [draw])
    for logits in (SMALL[:, ::2], SMALL[:, :0], SMALL.double(), SMALL[0]):
        with pytest.raises((ValueError, TypeError)):
            Sampler().draw(logits, [Draw(0)])
