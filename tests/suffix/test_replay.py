from sooner.bench.trace_scoring import ReplayScore, replay
from sooner.drafters.base import Drafter
from sooner.drafters.suffix import SuffixDrafter
from sooner.tree import DraftTree


class Counting(Drafter):
    def draft(self, contexts):
        return [DraftTree.chain(range(context.tokens[-1] + 1, context.tokens[-1] + 10)) for context in contexts]


def test_perfect_and_useless_drafts():
    traces = [("up", [0], range(1, 21)), ("flat", [0], [0] * 6), ("none", [0], [])]
    scores = replay(traces, Counting, 100, max_nodes=4)
    assert scores["up"] == ReplayScore(requests=1, steps=4, tokens=20, drafted=16, accepted=16)
    rates = [(score.tokens_per_step, score.drafted_per_step) for score in scores.values()]
    assert rates == [(5, 4), (1, 4), (1, 0)]


def test_no_token_is_added_beyond_the_response():
    assert replay([("a", [0], [1, 2])], Counting, 100, 4)["a"] == ReplayScore(1, 1, 2, 4, 2)


def test_a_drafter_learns_within_a_category_only():
    text = list(range(1, 90))
    scores = replay([("a", [0], text), ("b", [0], text), ("a", [0], text)], SuffixDrafter, 100)
    assert scores["b"].accepted == 0
    assert scores["a"].accepted > 75
