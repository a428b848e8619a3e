"""Several ranks against one, and against themselves with other drafters and batches."""

import random
from dataclasses import replace

import pytest
import torch

from sooner import SamplingParams
from support.decoders import chain_logits, load_decoder, random_tokens, relative_error
from support.engines import Adversary
from support.learned import KINDS, load, save_drafter
from support.tiny import save_tiny_model

pytestmark = pytest.mark.usefixtures("forked_ranks")

PROMPTS = [random.Random(0).choices(range(256), k=length) for length in (300, 33, 16, 1)]
PARAMS = [
    SamplingParams(temperature=seed % 2, seed=seed, max_tokens=24, ignore_eos=True, logprobs=2) for seed in range(4)
]


@pytest.mark.parametrize(
    ("ranks", "architecture", "settings", "options", "tolerance"),
    [
        (4, "llama", {"intermediate_size": 160, "attention_bias": True, "mlp_bias": True}, {}, 1e-5),
        (2, "qwen3", {"tie_word_embeddings": True, "shard": True}, {"backend": "reference"}, 1e-5),
        (2, "qwen2", {"dtype": torch.bfloat16, "intermediate_size": 160}, {"weights": "int16"}, 0.02),
    ],
)
def test_logits_are_those_of_one_rank(tmp_path, ranks, architecture, settings, options, tolerance):
    save_tiny_model(tmp_path, architecture, **settings)
    tokens = [*random_tokens(random.Random(0), 40), 0, 64, 65, 129, 130, 258]  # The ends of the ranks' vocabularies.
    expected = chain_logits(load_decoder(tmp_path, options.get("weights", "auto")), tokens)
    with load(tmp_path, tensor_parallel=ranks, **options) as llm:
        assert f"{ranks} ranks" in llm.settings
        assert llm._engine.model.page_bytes <= 0.6 * load_decoder(tmp_path).page_bytes
        assert relative_error(chain_logits(llm._engine.model, tokens, chunk=17), expected) < tolerance


@pytest.mark.parametrize("ranks", [2, 4])
def test_the_text_is_the_same_with_every_drafter_and_in_any_batch(target, tmp_path, ranks):
    with load(target, tensor_parallel=ranks) as llm:
        alone = [
            llm.generate(prompt, replace(one, cache_salt=str(one.seed)))[0]
            for prompt, one in zip(PROMPTS, PARAMS, strict=True)
        ]
    drafts = [Adversary(alone), "suffix", "recycle", str(target), *(save_drafter(tmp_path / one, one) for one in KINDS)]
    with load(target, *drafts, tensor_parallel=ranks, draft_tokens=96, chunk_size=50, kv_cache_gb=0.02) as llm:
        for cached in (0, 288):
            replies = llm.generate(PROMPTS, PARAMS)
            assert [(one.token_ids, one.logprobs) for one in replies] == [
                (one.token_ids, one.logprobs) for one in alone
            ]
            assert replies[0].stats.cached_tokens == cached
            assert sum(one.stats.accepted_tokens for one in replies) > 50
        assert llm._engine.speculator.ensemble.faults == 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_learned_drafter_guesses_as_on_one_rank(target, tmp_path, kind):
    drafter, counts = save_drafter(tmp_path / "learned", kind), []
    for ranks in (1, 2):
        with load(target, f"{drafter}:weights=float32", tensor_parallel=ranks, draft_tokens=64) as llm:
            counts.append([one.stats.accepted_tokens for one in llm.generate(PROMPTS, PARAMS)])
    assert counts[0] == counts[1]
    assert sum(counts[0]) > 8
