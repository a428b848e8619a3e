import inspect

import pytest
import torch

from sooner.compat import (
    NGramStorage,
    OneLevelNGramStorage,
    autoregressive_generate,
    ngram_assisted_speculative_generate,
    speculative_generate,
)
from sooner.sampling import MultinomialProcessor
from support.architectures import greedy, tiny_module

PROMPT = list(b"a prompt")


@pytest.fixture(scope="module")
def target():
    return tiny_module("llama")


@pytest.fixture(params=["plain", "speculative", "ngram"])
def generate(request, target):
    """Gives the tokens alone."""
    return {
        "plain": lambda **options: autoregressive_generate(PROMPT, target, **options),
        "speculative": lambda **options: speculative_generate(PROMPT, tiny_module("llama"), target, **options)[0],
        "ngram": lambda **options: ngram_assisted_speculative_generate(PROMPT, NGramStorage(3, 259), target, **options)[
            0
        ],
    }[request.param]


def test_the_signatures():
    common = "logits_processor max_gen_len eos_tokens_id pad_token_id use_cache"
    for function, names in (
        (
            autoregressive_generate,
            "inputs model max_gen_len logits_processor eos_tokens_id pad_token_id use_cache debug",
        ),
        (
            speculative_generate,
            f"inputs drafter target tokenizer gamma {common} skip_sample_adjustment first_target debug",
        ),
        (
            ngram_assisted_speculative_generate,
            f"inputs ngramstorage target tokenizer gamma filler_top_k {common} first_target stop_if_unknown debug",
        ),
    ):
        assert list(inspect.signature(function).parameters) == names.split()


def test_greedy_is_greedy_and_stops_at_the_earliest_stop(generate, target):
    expected = greedy(target, PROMPT, 40)
    assert generate(eos_tokens_id=-1, use_cache=True) == expected
    assert generate(max_gen_len=1) == expected[:1] == generate(eos_tokens_id=expected[0])
    assert generate(eos_tokens_id=[expected[4], expected[2]]) == expected[: expected.index(expected[2]) + 1]
    assert len(generate(eos_tokens_id=[], max_gen_len=500)) == 128 - len(PROMPT)


def test_the_seed_of_torch_repeats_a_sample(generate):
    texts = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        texts.append(generate(logits_processor=MultinomialProcessor(1.0), eos_tokens_id=[]))
    assert texts[0] == texts[1] != texts[2]


def test_acceptance_rates(target):
    options = {"eos_tokens_id": [], "max_gen_len": 30}
    assert speculative_generate(PROMPT, target, target, **options)[1] == 1
    tokens, rate = speculative_generate(PROMPT, tiny_module("llama", seed=1), target, **options)
    assert (tokens, rate < 0.2) == (greedy(target, PROMPT, 30), True)
    assert speculative_generate(PROMPT, target, target, max_gen_len=1)[1] == 0
    storage = OneLevelNGramStorage(4, 259)
    first, second = (ngram_assisted_speculative_generate(PROMPT, storage, target, **options)[1] for _ in range(2))
    assert first < 0.3 < 0.9 < second


def test_skipping_the_adjustment_changes_the_sample(target):
    texts = []
    for skip in (False, True):
        torch.manual_seed(0)
        options = {"logits_processor": MultinomialProcessor(2.0), "eos_tokens_id": [], "skip_sample_adjustment": skip}
        texts.append(speculative_generate(PROMPT, tiny_module("llama", seed=1), target, **options)[0])
    assert texts[0] != texts[1]


def test_the_debug_view(target, capsys):
    class Numbers:
        def decode(self, tokens):
            return "".join(f"<{token}>\n" for token in tokens)

    first, second, third = greedy(target, PROMPT, 3)
    storage = OneLevelNGramStorage(2, 259)
    storage.initialize(torch.tensor([[first, second, third ^ 1]] * 3))
    ngram_assisted_speculative_generate(PROMPT, storage, target, Numbers(), gamma=2, debug=True)
    step = capsys.readouterr().out.splitlines()[1]
    assert step == f"\x1b[32m<{second}>\\n\x1b[0m\x1b[31m<{third ^ 1}>\\n\x1b[0m\x1b[34m<{third}>\\n\x1b[0m"


def test_storages():
    def follower(storage, *context):
        tokens, known = storage.next_token(torch.tensor([context]))
        return tokens.item() if known.item() else None

    backing_off, single = NGramStorage(4, 10), OneLevelNGramStorage(4, 10)
    for storage in (backing_off, single):
        storage.initialize(torch.tensor([[1, 2, 3, 4]]))
        storage.update(torch.tensor([[0, 1, 2, 3]]), torch.tensor([[5]]))
        assert follower(storage, 1, 2, 3) == 4
        storage.update(torch.tensor([[1, 2, 3]]), torch.tensor([[6, 5]]))
        assert follower(storage, 9, 1, 2, 3) == 5
        assert [storage.has_gram(torch.tensor([1, 2, 3, last])) for last in (6, 7)] == [True, False]
    assert (follower(backing_off, 9, 2, 3), follower(single, 9, 2, 3), follower(backing_off, 3)) == (5, None, None)
    single.reset()
    assert follower(single, 1, 2, 3) is None
    with pytest.raises(AssertionError, match="at least 2"):
        NGramStorage(1, 10)


def test_stop_tokens_may_be_a_tensor(target):
    tokens = autoregressive_generate([1, 2, 3], target, 8, eos_tokens_id=[])
    for stops in (torch.tensor(tokens[0]), torch.tensor(tokens[:2])):
        assert autoregressive_generate([1, 2, 3], target, 8, eos_tokens_id=stops) == tokens[:1]


def test_a_model_gets_the_notice_on_rounding_once(caplog):
    model = tiny_module("gpt2")
    for _ in range(2):
        autoregressive_generate(PROMPT, model, max_gen_len=1)
    assert caplog.text.count("rounding can vary") == 1
