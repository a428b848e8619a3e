import random
from dataclasses import replace

import pytest

from sooner import SamplingParams
from support.decoders import random_tokens
from support.engines import Adversary
from support.learned import load

PROMPT = random_tokens(random.Random(0), 140)
PARAMS = SamplingParams(temperature=1, seed=1, max_tokens=30, ignore_eos=True, logprobs=0)


@pytest.mark.usefixtures("forked_ranks")
def test_two_ranks_write_what_one_does(sample):
    with load(sample.folder) as llm:
        [alone] = llm.generate(PROMPT, PARAMS)
    with load(sample.folder, Adversary([alone]), tensor_parallel=2, draft_tokens=12, chunk_size=50) as llm:
        [drafted] = llm.generate(PROMPT, PARAMS)
        [plain] = llm.generate(PROMPT, replace(PARAMS, speculate=False, cache_salt="apart"))
    assert drafted.stats.accepted_tokens > 5
    assert (drafted.token_ids, drafted.logprobs) == (plain.token_ids, plain.logprobs)
    assert drafted.token_ids == alone.token_ids
    for token, ours, theirs in zip(alone.token_ids, drafted.logprobs, alone.logprobs, strict=True):
        assert ours[token].logprob == pytest.approx(theirs[token].logprob, abs=1e-3)
