import random
import statistics

import pytest

from sooner import SamplingParams
from sooner.errors import OptionError
from support.decoders import random_tokens
from support.engines import Adversary
from support.learned import load
from support.tiny import save_tiny_model

PROMPT = random_tokens(random.Random(0), 100)
PARAMS = SamplingParams(temperature=1, seed=1, max_tokens=30, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tiny_model(folder := tmp_path_factory.mktemp("model"), "llama", head_dim=64)
    return folder


def test_the_pool_holds_more_for_the_target_and_its_draft_model(folder):
    with load(folder, folder) as floats, load(folder, folder, kv_cache_dtype="int8") as integers:
        sizes = [llm._engine.scheduler.paging.pool.size for llm in (floats, integers)]
        assert sizes[1] / sizes[0] == pytest.approx(4 * 64 / (64 + 4), rel=0.03)
        assert ("tokens in int8" in floats.settings, "tokens in int8" in integers.settings) == (False, True)


@pytest.mark.usefixtures("forked_ranks")
def test_every_rank_has_it(folder):
    with load(folder, kv_cache_dtype="int8") as llm:
        [alone] = llm.generate(PROMPT, PARAMS)
    with load(folder, Adversary([alone]), kv_cache_dtype="int8", tensor_parallel=2, chunk_size=50) as llm:
        [shared] = llm.generate(PROMPT, PARAMS)
    assert shared.stats.accepted_tokens > 5
    assert shared.token_ids == alone.token_ids
    errors = [
        abs(ours[token].logprob - theirs[token].logprob)
        for token, ours, theirs in zip(alone.token_ids, shared.logprobs, alone.logprobs, strict=True)
    ]
    assert statistics.median(errors) < 1e-4


@pytest.mark.parametrize(
    ("options", "phrase"),
    [({"kv_cache_dtype": "fp8"}, "int8"), ({"kv_cache_dtype": "int8", "backend": "transformers"}, "native decoder")],
)
def test_refusals(folder, options, phrase):
    with pytest.raises(OptionError, match=f"kv_cache_dtype.*{phrase}"):
        load(folder, **options)
