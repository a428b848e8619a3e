import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sooner.drafters.neural.ddtree import best_paths

CHANCES = st.lists(st.floats(0.001, 1) | st.sampled_from([0.25, 0.5, 1.0]), min_size=1, max_size=4)


@given(st.lists(CHANCES, max_size=4), st.integers(0, 60), st.sampled_from([0, 0.1]))
def test_it_holds_the_best_paths(positions, count, min_prob):
    ranked = [(list(range(len(row))), sorted(row, reverse=True)) for row in positions]
    paths = {
        path: math.prod(ranked[depth][1][token] for depth, token in enumerate(path))
        for length in range(1, len(ranked) + 1)
        for path in itertools.product(*(tokens for tokens, _ in ranked[:length]))
    }
    tree = best_paths(ranked, count, min_prob)
    spelled = [tuple(tree.tokens_to(node)) for node in range(len(tree))]
    assert len(set(spelled)) == len(tree)
    assert tree.probs == pytest.approx([paths[path] for path in spelled])
    assert tree.probs == pytest.approx(
        [prob for prob in sorted(paths.values(), reverse=True) if prob >= min_prob][:count]
    )
