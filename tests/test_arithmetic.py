import math
import random

import pytest
import torch

from sooner import arithmetic


def test_log_and_exp_are_right_to_the_last_few_bits():
    rng = random.Random(0)
    for _ in range(3000):
        x = rng.uniform(-700, 700) * rng.choice([1, 1e-2, 1e-9])
        assert arithmetic.exp(x) == pytest.approx(math.exp(x), rel=1e-15, abs=0)
        assert arithmetic.log(math.exp(x)) == pytest.approx(math.log(math.exp(x)), rel=1e-15, abs=0)


def test_the_ends_of_their_ranges():
    assert [arithmetic.log(x) for x in (0, 1, math.inf)] == [-math.inf, 0, math.inf]
    assert [arithmetic.exp(x) for x in (-math.inf, -800, 0, 800, math.inf)] == [0, 0, 1, math.inf, math.inf]
    assert all(map(math.isnan, (arithmetic.log(-1), arithmetic.log(math.nan), arithmetic.exp(math.nan))))


@pytest.mark.parametrize("width", [3, 5000])
def test_products_and_lengths_do_not_depend_on_the_order_of_their_sums(width):
    left, right = torch.randn(2, 40, width, generator=torch.Generator().manual_seed(0))
    left[0], right[1] = 0, right[1] * 1e-20
    found, exact = arithmetic.product(left, right), left.double() @ right.double().T
    assert ((found - exact).norm(dim=0) < 1e-5 * exact.norm(dim=0)).all()
    assert torch.allclose(arithmetic.lengths(left), left.norm(dim=1), rtol=1e-6)
    grid = arithmetic._on_grid(left)
    assert torch.equal(grid @ grid.T, grid.flip(1) @ grid.flip(1).T)
