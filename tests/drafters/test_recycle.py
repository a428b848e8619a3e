import pytest
import torch

from sooner import DraftContext, DraftHost, DraftTree, Outcome, SamplingParams
from sooner.drafters.recycle import RecycleDrafter

VOCAB = 50


def attached(**settings):
    drafter = RecycleDrafter(**settings)
    drafter.attach(DraftHost(VOCAB))
    return drafter


def context_of(tokens, salt=None):
    return DraftContext(0, list(tokens), 1, SamplingParams(cache_salt=salt), max_nodes=8, max_depth=8)


def teach(drafter, tokens, favourites, tree=None, salt=None):
    """A step after `tokens` that rejected all of `tree`; the model's favourite at the root and at each node."""
    outcome = Outcome(context_of([*tokens, favourites[0]], salt), favourites[:1], tree or DraftTree(), first_row=1)
    drafter.observe([outcome], 20 * torch.eye(VOCAB)[[0, *favourites]])


def guesses(drafter, tokens, salt=None):
    return drafter.draft([context_of(tokens, salt)])[0].tokens


def test_it_learns_from_rejected_nodes_and_chains_what_it_learned():
    drafter = attached()
    teach(drafter, [1, 2], [9, 4, 5], DraftTree.chain([3, 4]))
    assert guesses(drafter, [1, 2]) == [9]
    assert guesses(drafter, [2, 3]) == [4, 5]


def test_two_tokens_of_context_outweigh_one():
    drafter = attached()
    teach(drafter, [1, 2], [7])
    teach(drafter, [3, 2], [8])
    assert guesses(drafter, [1, 2]) == [7, 8]
    assert guesses(drafter, [3, 2]) == [8, 7]
    assert sorted(guesses(drafter, [4, 2])) == [7, 8]


def test_salts_do_not_see_each_other():
    drafter = attached()
    teach(drafter, [1, 2], [7], salt="a")
    assert [guesses(drafter, [1, 2], salt) for salt in ("a", "b", None)] == [[7], [], []]


def test_the_least_recently_seen_contexts_are_forgotten():
    drafter = attached(max_contexts=4)
    for last in (2, 3, 2, 4):
        teach(drafter, [1, last], [last + 10])
    assert [guesses(drafter, [1, last]) for last in (2, 3, 4)] == [[12], [], [14]]


def test_its_state_carries_over():
    drafter, restored = attached(), attached()
    teach(drafter, [1, 2], [9, 4, 5], DraftTree.chain([3, 4]), salt="a")
    restored.import_state(drafter.export_state())
    assert guesses(restored, [2, 3], "a") == [4, 5]


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state.pop("probs"),
        lambda state: state["probs"].fill(float("nan")),
        lambda state: state.update(tokens=state["tokens"][:1]),
    ],
)
def test_a_malformed_state_adds_nothing(damage):
    drafter, restored = attached(), attached()
    teach(drafter, [1, 2], [9])
    damage(state := drafter.export_state())
    with pytest.raises(ValueError, match=r"missing|range"):
        restored.import_state(state)
    assert guesses(restored, [1, 2]) == []
