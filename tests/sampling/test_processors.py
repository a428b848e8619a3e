"""Processors, filters and penalties against transformers' own."""

import pickle
import random

import numpy as np
import pytest
import torch
import transformers as hf

from sooner import OptionError, SamplingParams
from sooner.sampling import (
    GreedyProcessor,
    LogitsProcessor,
    MultinomialProcessor,
    NucleusProcessor,
    TopKNucleusProcessor,
    TopKProcessor,
)
from sooner.sampling.policy import Policy
from sooner.sampling.sampler import Sampler

VOCAB = 1003
PROCESSORS = [
    (GreedyProcessor(), []),
    (MultinomialProcessor(0.7), []),
    (TopKProcessor(0.7, 5), [hf.TopKLogitsWarper(5)]),
    (TopKProcessor(1.5, 300), [hf.TopKLogitsWarper(300)]),
    (TopKProcessor(1.0, 5000), [hf.TopKLogitsWarper(5000)]),
    (NucleusProcessor(0.7, 0.83), [hf.TopPLogitsWarper(0.83)]),
    (NucleusProcessor(2.0, 0.0), [hf.TopPLogitsWarper(0.0)]),
    (TopKNucleusProcessor(1.3, 40, 0.61), [hf.TopKLogitsWarper(40), hf.TopPLogitsWarper(0.61)]),
]


@pytest.fixture(params=["smooth", "ties", "-inf"])
def logits(request, variant):
    generator = torch.Generator().manual_seed(0)
    values = 2 * torch.randn(24, VOCAB, generator=generator)
    if request.param != "smooth":
        values = (2 * values).round() / 2
    if request.param == "-inf":
        values[torch.rand(values.shape, generator=generator) < 0.8] = -torch.inf
    return values


@pytest.fixture(autouse=True)
def _stable_sort(monkeypatch):
    """Which of several tied tokens transformers keeps is otherwise left to the sort."""
    sort = torch.sort
    monkeypatch.setattr(torch, "sort", lambda *arguments, **options: sort(*arguments, **options, stable=True))


def assert_same_distribution(actual, expected):
    assert torch.equal(actual > 0, expected > 0)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize(("processor", "warpers"), PROCESSORS)
def test_processors_filter_before_the_temperature(processor, warpers, logits):
    before = logits.clone()
    expected = torch.softmax(hf.LogitsProcessorList(warpers)(None, logits) / processor.temperature, -1)
    assert_same_distribution(processor(logits.view(2, 3, 4, VOCAB)).view(24, VOCAB), expected)
    assert_same_distribution(processor(logits[0]), expected[0])
    assert torch.equal(logits, before)

    policy = Policy(SamplingParams(logits_processor=processor, temperature=9), 0, [1], Sampler(), VOCAB)
    if processor.is_greedy:
        expected = torch.eye(VOCAB)[logits.argmax(-1)]
    assert_same_distribution(torch.from_numpy(policy.probs(logits[0], ())), expected[0])


@pytest.mark.parametrize(
    ("options", "theirs"),
    [
        ({"top_k": 7, "temperature": 0.5}, [hf.TemperatureLogitsWarper(0.5), hf.TopKLogitsWarper(7)]),
        ({"top_p": 0.77, "temperature": 1.7}, [hf.TemperatureLogitsWarper(1.7), hf.TopPLogitsWarper(0.77)]),
        ({"min_p": 0.07, "temperature": 0.8}, [hf.TemperatureLogitsWarper(0.8), hf.MinPLogitsWarper(0.07)]),
        ({"repetition_penalty": 1.4}, [hf.RepetitionPenaltyLogitsProcessor(1.4)]),
        ({"min_tokens": 60}, [hf.MinNewTokensLengthLogitsProcessor(200, 60, list(range(0, VOCAB, 3)))]),
        (
            {"logit_bias": {"3": 4.5, 9: -2}, "repetition_penalty": 0.8, "top_k": 200, "top_p": 0.9, "min_p": 0.01},
            [
                hf.SequenceBiasLogitsProcessor([[[3], 4.5], [[9], -2.0]]),
                hf.RepetitionPenaltyLogitsProcessor(0.8),
                hf.TopKLogitsWarper(200),
                hf.TopPLogitsWarper(0.9),
                hf.MinPLogitsWarper(0.01),
            ],
        ),
    ],
)
def test_options_apply_the_temperature_first(options, theirs, logits):
    text = torch.randint(VOCAB, (250,), generator=torch.Generator().manual_seed(1)).tolist()
    tokens = text[:200]
    policy = Policy(SamplingParams(**options), 0, tokens, Sampler(), VOCAB, set(range(0, VOCAB, 3)))
    tokens += text[200:230]
    expected = torch.softmax(hf.LogitsProcessorList(theirs)(torch.tensor([text] * len(logits)), logits), -1)
    assert_same_distribution(torch.tensor(np.stack([policy.probs(row, text[230:]) for row in logits])), expected)


def test_presence_and_frequency_count_the_output_and_the_guesses_but_not_the_prompt():
    tokens = [0, 0]
    policy = Policy(SamplingParams(presence_penalty=0.5, frequency_penalty=2), 0, tokens, Sampler(), 5)
    tokens += [1, 2]
    assert policy.adjust(np.zeros(5, np.float32), [2, 3]).tolist() == [0, -2.5, -4.5, -2.5, 0]
    assert policy.adjust(np.zeros(5, np.float32), [4]).tolist() == [0, -2.5, -2.5, 0, -2.5]


@pytest.mark.parametrize("shape", [(), (3,), (2, 5)])
def test_sample_keeps_the_leading_dimensions(shape):
    probs = torch.tensor([0.0, 0.0, 1.0, 0.0]).expand(*shape, 4)
    for processor in (GreedyProcessor(), MultinomialProcessor(1)):
        assert torch.equal(processor.sample(probs), torch.full((*shape, 1), 2))


def test_half_precision_keeps_its_type():
    probs = TopKProcessor(1, 2)(torch.tensor([[1.0, 3.0, 2.0]], dtype=torch.bfloat16))
    assert (probs.dtype, (probs > 0).tolist()) == (torch.bfloat16, [[False, True, True]])


@pytest.mark.parametrize("is_greedy", [True, False])
def test_a_subclass_that_edits_in_place_and_samples_its_own_way(is_greedy):
    class Own(LogitsProcessor):
        def _process(self, logits):
            logits[..., 0] = -torch.inf
            return logits

        def sample(self, probs):
            return probs.argmax(-1, keepdim=True) if is_greedy else torch.multinomial(probs, 1)

    logits, state = torch.zeros(2), torch.get_rng_state()
    assert Own(1)(logits).tolist() == [0, 1]
    assert logits.tolist() == [0, 0]
    assert Own(1).is_greedy == is_greedy
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "options",
    [
        {"n": 0},
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"frequency_penalty": 3},
        {"min_tokens": 5, "max_tokens": 4},
        {"logprobs": 21},
        {"logit_bias": {"x": 1}},
        {"logit_bias": {1: float("nan")}},
        {"logit_bias": [1]},
        {"logits_processor": print},
        {"structured_outputs": {}},
        {"structured_outputs": {"regex": "a", "choice": ["a"]}},
        {"structured_outputs": {"regexp": "a"}},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(OptionError, match=next(iter(options))):
        SamplingParams(**options)


def test_an_empty_batch():
    assert TopKNucleusProcessor(1, 2, 0.5)(torch.zeros(0, 4)).shape == (0, 4)


def test_trying_out_a_subclass_gives_it_room_and_leaves_the_global_generators():
    class Own(TopKProcessor):
        def sample(self, probs):
            weights, ids = probs.topk(50)
            np.random.random()
            return ids[..., random.choices(range(50), weights[0].tolist())]

    before = random.getstate(), pickle.dumps(np.random.get_state())
    assert not Own(1, 50).is_greedy
    assert (random.getstate(), pickle.dumps(np.random.get_state())) == before
