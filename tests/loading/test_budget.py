import pytest

from sooner import ModelError, OptionError
from sooner.loading.budget import GB, WORKING_BYTES, check_context, check_weights_fit, size_pool
from sooner.options import Options

PAGE_BYTES = GB // 100


def pool(free_gb, **options):
    """For a model with 4,096 positions, which take 256 pages."""
    return size_pool(PAGE_BYTES, 4096, free_gb * GB + WORKING_BYTES, Options(**options))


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
    with pytest.raises(OptionError, match=message):
        pool(free_gb, **options)


def test_weights_need_working_room():
    check_weights_fit("m", GB, GB + WORKING_BYTES, Options())
    with pytest.raises(ModelError, match="use weights=int8"):
        check_weights_fit("m", GB, GB + WORKING_BYTES - 1, Options())
    with pytest.raises(ModelError, match="use a smaller model"):
        check_weights_fit("m", GB, GB, Options(weights="int4"))


def test_the_context_cannot_exceed_the_models():
    check_context(512, Options(max_model_len=512))
    with pytest.raises(OptionError, match="beyond the model's 512"):
        check_context(512, Options(max_model_len=513))
