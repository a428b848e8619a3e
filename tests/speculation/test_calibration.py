import random

import pytest

from sooner import DraftTree
from sooner.speculation.calibration import Calibration
from sooner.speculation.candidates import Candidates


def propose(calibration, *guesses):
    """One (token, claimed chance) or None for each drafter."""
    candidates = Candidates(calibration, [f"drafter {number}" for number in range(len(guesses))])
    for source, guess in enumerate(guesses):
        if guess:
            candidates.add(source, DraftTree.chain([guess[0]], guess[1]))
    candidates.tree()
    return candidates


def test_each_source_and_range_is_corrected_by_its_own_record():
    calibration, generator = Calibration(2), random.Random(0)
    truth = {((1, 0.9), None): 0.3, ((1, 0.2), None): 0.15, (None, (1, 0.2)): 0.7}
    for _ in range(1500):
        for guesses, chance in truth.items():
            propose(calibration, *guesses).learn([1 if generator.random() < chance else 0])
    for guesses, chance in truth.items():
        assert propose(calibration, *guesses).tree().probs[0] == pytest.approx(chance, abs=0.08)


def test_agreement_raises_a_guess_and_dissent_lowers_it():
    calibration, generator = Calibration(2), random.Random(0)
    for _ in range(1500):
        guesses = [(0 if generator.random() < 0.6 else generator.randint(1, 20), 0.6) for _ in range(2)]
        propose(calibration, *guesses).learn([0])
    assert propose(calibration, (1, 0.6), (1, 0.6)).tree().probs[0] > 0.9
    assert max(propose(calibration, (1, 0.6), (2, 0.6)).tree().probs) < 0.5


def test_a_miss_says_nothing_about_the_nodes_below_it():
    calibration = Calibration(1)

    def chain():
        candidates = Candidates(calibration, ["only"])
        candidates.add(0, DraftTree([1, 2], [-1, 0], [0.01, 0.0099]))
        return candidates, candidates.tree()

    for _ in range(50):
        chain()[0].learn([7, 7])
    _, tree = chain()
    assert tree.probs[1] / tree.probs[0] > 0.97
