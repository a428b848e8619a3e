"""What generation_config.json says: read, honoured as transformers does, or refused by name."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers

from sooner import LLM, ModelError, OptionError, SamplingParams
from sooner.compat import Speculative
from sooner.models.generation import GenerationDefaults
from sooner.sampling.rules import NO_RULES
from support.engines import Adversary
from support.tiny import EOS_TOKEN_ID

PROMPT = list(b"abcabcab")
GREEDY = SamplingParams(temperature=0, seed=1, max_tokens=40)

HONOURED = {
    **{"temperature": 0.5, "top_k": 3, "top_p": 0.5, "min_p": 0.1, "repetition_penalty": 1.1, "do_sample": False},
    **{"max_new_tokens": 5, "max_length": 50, "min_new_tokens": 2, "min_length": 9, "stop_strings": "x"},
    **{"suppress_tokens": [1], "begin_suppress_tokens": [1], "bad_words_ids": [[1]], "sequence_bias": [[[1], 1.0]]},
    **{"no_repeat_ngram_size": 2, "eos_token_id": 1},
}
REFUSED = {
    **{"num_beams": 4, "constraints": [1], "force_words_ids": [[1]], "penalty_alpha": 0.6, "dola_layers": "high"},
    **{"guidance_scale": 1.5, "typical_p": 0.9, "top_h": 0.4, "epsilon_cutoff": 3e-4, "eta_cutoff": 3e-4},
    **{"encoder_repetition_penalty": 1.2, "encoder_no_repeat_ngram_size": 3, "forced_bos_token_id": 0},
    **{"forced_eos_token_id": 0, "exponential_decay_length_penalty": [5, 1.5], "token_healing": True},
    **{"watermarking_config": {"bias": 2.0}, "max_time": 5.0},
}
WITHOUT_EFFECT = {
    *("early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups", "low_memory"),  # They need beams.
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "compile_config"),
    *("disable_compile", "continuous_batching_config", "renormalize_logits", "remove_invalid_values"),
    *("num_return_sequences", "output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "pad_token_id", "bos_token_id", "decoder_start_token_id", "transformers_version"),
    *("use_mtp", "is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "speculation_type"),
    *("assistant_confidence_threshold", "prompt_lookup_num_tokens", "max_matching_ngram_size", "target_lookbehind"),
    *("assistant_early_exit", "assistant_lookbehind", "assistant_ensemble_weight", "_from_model_config"),
}


def read(generation, config=None, ignored=()):
    return GenerationDefaults.from_settings(config or {}, generation, "org/model", ignored)


def load(folder, **options):
    return LLM(folder, **{"threads": 1, "kv_cache_gb": 0.01, "draft": "none"} | options)


def by_transformers(folder, **options):
    module = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return module.generate(torch.tensor([PROMPT]), **options)[0, len(PROMPT) :].tolist()


@pytest.fixture
def configured(model, tmp_path):
    def with_settings(**settings):
        shutil.copytree(model, tmp_path, dirs_exist_ok=True)
        (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS_TOKEN_ID} | settings))
        return tmp_path

    return with_settings


@pytest.fixture(scope="module")
def free(model):
    """The reply without any setting."""
    return load(model).generate(PROMPT, GREEDY)[0]


def test_every_setting_of_transformers_is_accounted_for():
    assert set(transformers.GenerationConfig().to_dict()) <= {*HONOURED, *REFUSED, *WITHOUT_EFFECT}
    for name, value in HONOURED.items():
        assert read({name: value}) != read({}), name


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *REFUSED.items(),
        *{"top_p": 2, "temperature": "hot", "do_sample": "no", "max_new_tokens": 0, "min_length": -1}.items(),
        *{"suppress_tokens": 5, "begin_suppress_tokens": ["a"], "stop_strings": [""]}.items(),
        *[("bad_words_ids", value) for value in ([1], [[]], [[2**70]])],
        *[("sequence_bias", value) for value in ([[1, 2.0]], [[[1]]], [[[1], float("nan")]], {"1": 1.0})],
    ],
    ids=str,
)
def test_what_is_unsupported_or_invalid_is_refused_by_name(name, value):
    with pytest.raises(ModelError, match=rf"^org/model: in generation_config\.json, .*{name}.*ignore_settings={name}"):
        read({name: value})
    assert read({name: value, "top_k": 5}, ignored=[name]) == read({"top_k": 5})


def test_settings_that_do_nothing_are_not_refused():
    stock = transformers.GenerationConfig._get_default_generation_params()
    assert read(stock).rules == NO_RULES
    assert read({"do_sample": False, "typical_p": 0.9, "temperature": 0.6}).sampling == {"temperature": 0}
    assert read({"do_sample": True, "penalty_alpha": 0.6, "cache_implementation": "hybrid", "note": 1}) == read({})


def test_end_of_text_ids_come_from_everywhere():
    config = {"eos_token_id": 0, "text_config": {"eos_token_id": 248044}}
    assert read({"eos_token_id": [7, 9]}, config, ["all"]).rules.eos_token_ids == {0, 7, 9, 248044}
    assert read(None, {"text_config": {"eos_token_id": 248044}}).rules.eos_token_ids == {248044}
    with pytest.raises(ModelError, match=r"config\.json: eos_token_id"):
        read({}, {"eos_token_id": "</s>"})


def test_config_json_stands_in_only_for_a_missing_file():
    config = {"top_k": 5, "text_config": {"top_k": 9, "top_p": 0.5}}
    assert read(None, config).sampling == {"top_k": 5, "top_p": 0.5}
    assert read({}, config).sampling == {}


CASES = {
    "suppress_tokens": lambda ids: {"suppress_tokens": [ids[2], ids[7], 5000]},
    "begin_suppress_tokens": lambda ids: {"begin_suppress_tokens": [ids[0], ids[3], 5000]},
    "bad_words_ids": lambda ids: {"bad_words_ids": [ids[3:6], [ids[20]], [EOS_TOKEN_ID]]},
    "a bad word begun by the prompt": lambda ids: {"bad_words_ids": [PROMPT[-2:] + ids[:2]]},
    "sequence_bias": lambda ids: {"sequence_bias": [[[*ids[2:4], 7], 30.0], [[9], 3.0]], "repetition_penalty": 1.3},
    "no token twice": lambda ids: {"no_repeat_ngram_size": 1, "sequence_bias": [[[97], 30.0], [[5], 30.0]]},
    "no trigram twice": lambda ids: {"no_repeat_ngram_size": 3, "sequence_bias": [[[97], 9.0], [[99], 9.0]]},
    "min_new_tokens": lambda ids: {"min_new_tokens": 6, "min_length": 30, "sequence_bias": [[[EOS_TOKEN_ID], 30.0]]},
    "min_length": lambda ids: {"min_length": 15, "sequence_bias": [[[EOS_TOKEN_ID], 30.0]]},
}


@pytest.mark.parametrize("case", CASES)
def test_rules_give_transformers_text_whatever_the_drafter(configured, free, case):
    settings = CASES[case](free.token_ids)
    folder = configured(**settings)
    greedy = replace(GREEDY, repetition_penalty=settings.get("repetition_penalty", 1))
    params = [greedy, replace(greedy, temperature=1, seed=2)]
    plain = load(folder).generate([PROMPT] * 2, params)
    assert free.token_ids != plain[0].token_ids == by_transformers(folder, max_new_tokens=40)
    drafters = {"right": Adversary(plain), "heedless of the rules": Adversary([free]), "itself": ["none", folder]}
    for name, draft in drafters.items():
        replies = load(folder, draft=draft, draft_tokens=8).generate([PROMPT] * 2, params)
        assert [one.token_ids for one in replies] == [one.token_ids for one in plain], name
        assert replies[0].stats.accepted_tokens or name == "heedless of the rules"


@pytest.mark.parametrize("verifier", ["rejection", "block"])
def test_no_verifier_lets_a_suppressed_token_through(configured, verifier):
    folder = configured(suppress_tokens=list(range(4, 259)))
    llm = load(folder, draft=["none", folder], draft_tokens=4, verifier=verifier)
    [reply] = llm.generate(PROMPT, SamplingParams(max_tokens=40, seed=0, logit_bias={9: 100}))
    assert set(reply.token_ids) <= {0, 1, 2, 3}
    assert reply.stats.accepted_tokens


@pytest.mark.parametrize("settings", [{"max_new_tokens": 5, "max_length": 30}, {"max_length": 13}], ids=str)
def test_the_models_limit_applies_where_a_request_has_none(configured, free, settings):
    folder = configured(do_sample=False, **settings)
    llm = load(folder)
    for params in (None, SamplingParams(temperature=0)):
        assert llm.generate(PROMPT, params)[0].token_ids == by_transformers(folder) == free.token_ids[:5]
    assert llm.generate(PROMPT, GREEDY)[0].token_ids == free.token_ids


def test_stop_strings_hold_beside_a_requests_own(configured):
    script = [[[*PROMPT[-2:], *b"one two."[:end]], 50.0] for end in range(1, 9)]
    folder = configured(stop_strings=["tw"], sequence_bias=script)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    llm = load(folder, draft=["none", folder], draft_tokens=8)
    [reply] = llm.generate(PROMPT, replace(GREEDY, stop="."))
    assert (reply.text, reply.stop_reason) == ("one ", "tw")
    assert reply.token_ids == by_transformers(folder, max_new_tokens=40, tokenizer=tokenizer)
    assert llm.generate(PROMPT, replace(GREEDY, stop="e"))[0].text == "on"
    assert llm.generate(PROMPT, replace(GREEDY, stop=".", ignore_eos=True))[0].text == "one two"
    assert llm.generate(PROMPT, replace(GREEDY, structured_outputs={"regex": "one two"}))[0].text == "one two"


def test_a_stop_string_may_be_a_special_token(configured, free):
    folder = configured(stop_strings="<|im_start|>", sequence_bias=[[[*free.token_ids[:3], 257], 50.0]])
    assert load(folder).generate(PROMPT, GREEDY)[0].token_ids == [*free.token_ids[:3], 257]
    with pytest.raises(ModelError, match="ignore_settings=stop_strings"):
        load(configured(stop_strings="<|im_start|>user"))


def test_a_refused_setting_can_be_ignored_and_a_draft_models_do_not_count(configured, model, free):
    folder = configured(num_beams=4, suppress_tokens=free.token_ids[:1])
    with pytest.raises(ModelError, match="num_beams=4 is not supported"):
        load(folder)
    assert load(folder, ignore_settings="num_beams").generate(PROMPT, GREEDY)[0].token_ids[0] != free.token_ids[0]
    for llm in (load(folder, ignore_settings=["all"]), load(model, draft=folder)):
        assert llm.generate(PROMPT, GREEDY)[0].token_ids == free.token_ids
    with pytest.raises(OptionError, match="ignore_settings"):
        load(folder, ignore_settings=True)


def test_a_loaded_models_settings_apply_once(configured):
    folder = configured()
    module = transformers.AutoModelForCausalLM.from_pretrained(folder)
    module.generation_config.sequence_bias = {(9,): 3.0, (9, 9): -2.0}
    prompt = torch.tensor([PROMPT])
    expected = module.generate(prompt, max_new_tokens=40)
    assert load(module).generate(PROMPT, GREEDY)[0].token_ids == expected[0, len(PROMPT) :].tolist()
    assert torch.equal(module.generate(prompt, max_new_tokens=40, custom_generate=Speculative(threads=1)), expected)
