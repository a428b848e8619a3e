import pytest

from sooner import DraftContext, SamplingParams
from sooner.drafters.neural.tree_builder import TreeBuilder
from sooner.sampling.policy import Policy
from sooner.sampling.sampler import Sampler
from sooner.speculation.planner import Planner, Step
from sooner.speculation.step_cost import Load, StepCost
from sooner.tree import ROOT


@pytest.mark.parametrize(
    ("node_prices", "expanded"),
    [([], [0, 1, 2]), ([0, 0, 0, 0, 0.9], [0, 1, 2]), ([0, 0, 0, 0.9], [0, 1]), ([0, 0.9], [])],
    ids=["free", "a cheap row is left", "the last can be displaced", "none can"],
)
def test_a_leaf_is_expanded_only_if_its_child_could_be_verified(node_prices, expanded):
    policy = Policy(SamplingParams(), 0, [1], Sampler(), 10)
    context = DraftContext(0, [1], 1, max_nodes=20, max_depth=9, node_prices=node_prices, policy=policy)
    builder = TreeBuilder(context, 9, branches=True, pages=[0], slots=20)
    builder.add_children(ROOT, 1, [2, 3, 4], [0.5, 0.3, 0.1])
    assert builder.promising(4)[0] == expanded


def test_nodes_are_priced_by_the_cost_at_their_place():
    planner, load = Planner(StepCost()), Load(1, 0, 0)
    for rows in [1, 2, 4, 6, 8, 12, 16, 24, 32] * 30:
        planner.cost.record(Load(rows, 0, 0), max(rows, 8) / 100)
    prices = planner.node_prices(Step(load, load), token_seconds=0.04)
    assert prices == sorted(prices)
    assert prices[1] < 0.05
    assert prices[15] == pytest.approx(0.25, rel=0.2)
