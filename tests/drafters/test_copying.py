"""The ngram and prediction drafters."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sooner import DraftContext, OptionError
from sooner.drafters.ngram import NgramDrafter
from sooner.drafters.prediction import PredictionDrafter


def context_of(tokens, **fields):
    return DraftContext(0, list(tokens), len(tokens), max_nodes=16, max_depth=16, **fields)


def brute_force(tokens, shortest, longest):
    for length in range(min(longest, len(tokens)), shortest - 1, -1):
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                return (tokens[end:] * 16)[:16]
    return []


@settings(deadline=None, derandomize=True, max_examples=200)
@given(
    st.lists(st.sampled_from([0, 1, 0xD800, 150_000]), min_size=1, max_size=40), st.integers(1, 4), st.integers(0, 4)
)
def test_ngram_copies_from_the_latest_of_the_longest_matches(tokens, shortest, span):
    drafter, context = NgramDrafter(min=shortest, max=shortest + span), context_of([])
    for token in tokens:
        context.tokens.append(token)
        [tree] = drafter.draft([context])
        assert tree.tokens == brute_force(context.tokens, shortest, shortest + span)


def test_ngram_believes_a_longer_match_more():
    short, long = NgramDrafter().draft([context_of([*range(20), 99, 8, 9]), context_of([*range(20), 99, *range(10)])])
    assert short.tokens == long.tokens[:11] + short.tokens[11:]
    assert long.probs[0] > short.probs[0]


@pytest.mark.parametrize("settings", [{"min": 0}, {"min": 4, "max": 3}, {"max": 2.5}])
def test_ngram_refuses_impossible_lengths(settings):
    with pytest.raises(OptionError, match="ngram's"):
        NgramDrafter(**settings)


def steps_to_write(answer, prediction):
    drafter, context = PredictionDrafter(), context_of([1000, 1001], prediction=prediction)
    steps = 0
    while (written := len(context.tokens) - 2) < len(answer):
        [tree] = drafter.draft([context])
        context.tokens += answer[written : written + len(tree.follow(answer[written:])) + 1]
        steps += 1
    return steps


FILE = random.Random(0).choices(range(40), k=340)


@pytest.mark.parametrize(
    ("answer", "extra_steps"),
    [
        (FILE, 0),
        ([*FILE[:100], 77, *FILE[101:]], 1),
        ([*FILE[:100], *range(50, 60), *FILE[100:]], 14),
        ([*FILE[:100], *FILE[150:]], 1),
        ([70, 71, 72, *FILE], 6),
        ([*FILE[200:], *FILE[:200]], 5),
    ],
    ids=["same", "replaced", "inserted", "deleted", "preamble", "moved"],
)
def test_a_prediction_is_picked_up_again_after_a_difference(answer, extra_steps):
    assert steps_to_write(answer, FILE) <= len(FILE) / 17 + extra_steps


def test_of_two_like_passages_the_next_one_is_followed():
    passage = list(range(100, 140))
    prediction = [*passage, 1, 2, 3, 4, 5, 6, *passage, 7, 8, 9]
    drafter, context = PredictionDrafter(), context_of([0], prediction=prediction)
    context.tokens += prediction[:46]
    drafter.draft([context])
    context.tokens += [55, 56, *passage]
    assert drafter.draft([context])[0].tokens == [7, 8, 9]


def test_a_request_without_a_prediction_gets_no_guesses():
    assert len(PredictionDrafter().draft([context_of([1, 2, 1, 2])])[0]) == 0
