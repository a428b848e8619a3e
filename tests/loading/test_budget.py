import contextlib
import random

import pytest

from sooner import ModelError, OptionError
from sooner.loading.budget import PageCost, check_context, size_pools
from sooner.options import Options
from sooner.weights.room import GB, WORKING_BYTES, check_weights_fit

PAGE_BYTES = GB // 100


def pool(free_gb, **options):
    """For a model with 4,096 positions, which take 256 pages."""
    pools = size_pools(PageCost(PAGE_BYTES), 4096, free_gb * GB + WORKING_BYTES, Options(**options))
    return pools.pages, pools.max_model_len


@pytest.mark.parametrize(
    ("free_gb", "options", "pages", "context"),
    [
        (10, {}, 500, 4096),
        (2, {}, 100, 1600),
        (2, {"max_model_len": 2400}, 150, 2400),
        (10, {"kv_cache_gb": 9}, 900, 4096),
        (10, {"kv_cache_gb": 1}, 100, 1600),
        (1000, {"max_batch": 2, "max_model_len": 512}, 128, 512),
    ],
    ids=["half", "context shrinks", "asked context", "asked size", "asked small size", "no more than is useful"],
)
def test_pool_size(free_gb, options, pages, context):
    assert pool(free_gb, **options) == (pages, context)


@pytest.mark.parametrize(
    ("free_gb", "options", "message"),
    [
        (0, {}, "free some memory$"),
        (2, {"max_model_len": 4096}, "free some memory or lower max_model_len"),
        (2, {"kv_cache_gb": 3}, "2.0 GB is free; lower it"),
        (2, {"kv_cache_gb": 0.001}, "raise kv_cache_gb"),
    ],
)
def test_a_pool_that_cannot_fit(free_gb, options, message):
    with pytest.raises(OptionError if options else ModelError, match=message):
        pool(free_gb, **options)


def test_windows_buy_a_longer_context_from_the_same_memory():
    cost, free = PageCost(PAGE_BYTES, PAGE_BYTES * 9 // 10, span=20), 2 * GB + WORKING_BYTES
    pools = size_pools(cost, 4096, free, Options())
    assert (pools.max_model_len, pool(2)[1]) == (4096, 1600)
    assert pools.window_pages >= 4 * cost.span
    assert pools.bytes <= GB
    assert size_pools(cost, 4096, free, Options(max_model_len=200)).window_pages == 0


def test_any_budget_that_is_accepted_holds_its_longest_request():
    rng, accepted = random.Random(0), 0
    for _ in range(2000):
        cost = PageCost(PAGE_BYTES, rng.choice([1, 5, 9, 10]) * PAGE_BYTES // 10, rng.randint(4, 300))
        options = Options(max_model_len=rng.choice([None, rng.randint(2, 4096)]), kv_cache_gb=rng.uniform(0.01, 3))
        with contextlib.suppress(OptionError):
            pools = size_pools(cost, 4096, 10 * GB, options)
            accepted += 1
            assert pools.bytes <= options.kv_cache_gb * GB
            assert pools.pages * 16 >= pools.max_model_len >= (options.max_model_len or 2)
            assert pools.window_pages == 0 or pools.window_pages >= cost.span
    assert 1000 < accepted < 2000


def test_weights_need_working_room():
    savings = {"larger": -GB, "smaller": 0.2 * GB, "smallest": 0.5 * GB}.copy
    check_weights_fit("m", GB, GB + WORKING_BYTES, savings)
    with pytest.raises(ModelError, match=r"use smaller \(1.1 GB\), smallest \(0.8 GB\) or a smaller model"):
        check_weights_fit("m", GB, GB + WORKING_BYTES - 1, savings)
    with pytest.raises(ModelError, match=r"use smallest \(0.8 GB\) or"):
        check_weights_fit("m", GB, GB, savings)
    with pytest.raises(ModelError, match="use a smaller model"):
        check_weights_fit("m", GB, GB // 2, savings)


def test_the_context_cannot_exceed_the_models():
    check_context(512, Options(max_model_len=512))
    with pytest.raises(OptionError, match="beyond the model's 512"):
        check_context(512, Options(max_model_len=513))
