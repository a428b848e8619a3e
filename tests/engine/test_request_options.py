"""Every request option gives what plain decoding gives, under every drafter."""

import json
import re
from dataclasses import replace

import pytest
import tokenizers
import torch

from sooner import LLM, DraftTree, RequestError, SamplingParams, StructuredOutputs
from sooner.drafters.neural.draft_model import DraftModel
from sooner.sampling import MultinomialProcessor, TopKNucleusProcessor
from sooner.sampling.grammar_hosts import GrammarHosts
from sooner.speculation.draft_choices import read_draft_option
from support.decoders import chain_logits, load_decoder
from support.engines import Adversary, Oracle
from support.tiny import EOS_TOKEN_ID

SCHEMA = {
    "type": "object",
    "properties": {
        "colour": {"enum": ["red", "green"]},
        "tags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 3},
    },
    "required": ["colour", "tags"],
    "additionalProperties": False,
}
PROMPT = list(b"hello hello hello hello, the quick brown fox jumps over the lazy dog")
OPTIONS = [
    {"min_p": 0.2},
    {"repetition_penalty": 0.5, "temperature": 0.3},
    {"presence_penalty": -2, "temperature": 0},
    {"frequency_penalty": 2, "logit_bias": dict.fromkeys(b"hello", 12)},
    {"logit_bias": {EOS_TOKEN_ID: 100}, "min_tokens": 9},
    {"logit_bias": {EOS_TOKEN_ID: 5}, "ignore_eos": True},
    {"logit_bias": {97: 9, 98: 9}, "stop": "ab", "min_tokens": 15, "logprobs": 1},
    {"logprobs": 5, "prompt_logprobs": 2, "top_p": 0.8},
    {"logits_processor": TopKNucleusProcessor(0.7, 5, 0.9)},
    {"structured_outputs": {"json": SCHEMA}, "logprobs": 0, "max_tokens": 70},
    {"structured_outputs": {"regex": r"(\d{2}-ab){4}"}, "frequency_penalty": 1},
    {"structured_outputs": {"choice": ["north-east", "north-west"]}, "temperature": 0},
    {"structured_outputs": {"grammar": 'root ::= "(" root ")" | "x+" [0-9]'}},
    {"structured_outputs": {"regex": "[xy]{9}", "starts_after": "!"}, "logit_bias": {ord("!"): 2.5}},
]
JOBS = [(PROMPT, SamplingParams(**{"seed": seed, "max_tokens": 40} | options)) for seed, options in enumerate(OPTIONS)]


@pytest.fixture(scope="module")
def rig(tiny_rig):
    return lambda *drafters, **options: tiny_rig(*drafters, eos={EOS_TOKEN_ID}, **options)


@pytest.fixture(scope="module")
def plain(rig):
    return rig().run_alone(JOBS)


def without_stats(replies):
    return [replace(reply, stats=None) for reply in replies]


@pytest.mark.parametrize("draft_tokens", [None, 7], ids=["planned", "fixed"])
@pytest.mark.parametrize("name", ["ngram:min=1", "suffix", "recycle", "auto", "model", "right", "wrong", "adversary"])
def test_every_option_under_every_drafter(rig, plain, tiny_folder, name, draft_tokens):
    special = {
        "model": DraftModel(load_decoder(tiny_folder, "int8")),
        "right": Oracle(plain),
        "wrong": Oracle(plain, shift=1),
        "adversary": Adversary(plain),
    }
    engine = rig(*([special[name]] if name in special else read_draft_option(name).drafters), draft_tokens=draft_tokens)
    replies = engine.run(JOBS)
    assert without_stats(replies) == without_stats(plain)
    assert sum(reply.stats.accepted_tokens for reply in replies) > 0
    assert engine.faults == 0
    if name in ("model", "right") and draft_tokens:
        assert min(reply.stats.tokens_per_step for reply in replies) > 2


def test_every_option_survives_chunks_and_preemption(rig, plain):
    replies = rig(Adversary(plain), draft_tokens=5, chunk_size=7, pages=10).run(JOBS)
    assert without_stats(replies) == without_stats(plain)
    assert sum(reply.stats.preemptions for reply in replies) > 0


def test_the_options_take_effect(plain):
    _, _, _, frequency, least, endless, stopped, _, _, schema, regex, choice, grammar, late = plain
    assert len(set(frequency.text[:8])) > 2
    assert (len(least.token_ids), least.finish_reason) == (10, "stop")
    assert (len(endless.token_ids), EOS_TOKEN_ID in endless.token_ids[:-1]) == (40, True)
    assert ("ab" in stopped.text, stopped.stop_reason, len(stopped.logprobs)) == (True, "ab", len(stopped.token_ids))
    assert json.loads(schema.text)["colour"] in ("red", "green")
    assert re.fullmatch(r"(\d{2}-ab){4}", regex.text)
    assert choice.text in ("north-east", "north-west")
    assert re.fullmatch(r"\(*x\+\d\)*", grammar.text)
    assert re.fullmatch(r"[^!]*![xy]{9}", late.text)


@pytest.mark.parametrize("least", range(1, 11))
def test_min_tokens_is_exact_within_a_run(rig, least):
    job = (PROMPT, SamplingParams(seed=1, logit_bias={EOS_TOKEN_ID: 100}, min_tokens=least))
    [reply] = rig(Oracle(rig().run([job])), draft_tokens=4).run([job])
    assert reply.token_ids.index(EOS_TOKEN_ID) == least == len(reply.token_ids) - 1


@pytest.mark.parametrize("place", range(12))
def test_ids_and_logprobs_end_with_the_text_within_a_run(rig, place):
    params = SamplingParams(seed=1, logprobs=5, structured_outputs={"choice": ["abcdefghijklmnop"]})
    [whole] = rig().run([(PROMPT, params)])
    for stop in ({"stop": whole.text[place]}, {"stop_token_ids": [whole.token_ids[place]]}):
        [reply] = rig(Oracle([whole]), draft_tokens=16).run([(PROMPT, replace(params, **stop))])
        assert reply.text == whole.text[:place]
        assert (reply.token_ids, reply.logprobs) == (whole.token_ids[: place + 1], whole.logprobs[: place + 1])


def test_logprobs_are_the_models_own(plain, tiny_folder):
    reply = plain[7]
    text = PROMPT + reply.token_ids
    expected = torch.log_softmax(chain_logits(load_decoder(tiny_folder), text), -1)
    assert reply.prompt_logprobs[0] is None
    entries = reply.prompt_logprobs[1:] + reply.logprobs
    for place, (entry, token, row) in enumerate(zip(entries, text[1:], expected[:-1], strict=True)):
        top = row.topk(2 if place < len(PROMPT) - 1 else 5).indices.tolist()
        assert list(entry) == list(dict.fromkeys([token, *top]))
        for other, score in entry.items():
            assert score.logprob == pytest.approx(row[other].item(), abs=1e-5)
            assert score.rank == 1 + (row > row[other]).sum()
    assert reply.prompt_logprobs[1][ord("e")].decoded_token == "e"
    assert json.loads(json.dumps(reply.to_dict()))["logprobs"][0][str(reply.token_ids[0])]["rank"] >= 1


def test_asking_for_logprobs_changes_no_token_and_prompt_logprobs_bypass_the_cache(rig, plain):
    engine, (prompt, params) = rig(), JOBS[7]
    bare, scored, again = engine.run_alone(
        [(prompt, replace(params, logprobs=None, prompt_logprobs=None)), JOBS[7], JOBS[0]]
    )
    assert (bare.token_ids, bare.logprobs) == (scored.token_ids, None)
    assert (scored.stats.cached_tokens, scored.prompt_logprobs) == (0, plain[7].prompt_logprobs)
    assert again.stats.cached_tokens > 0


def test_forced_tokens_are_free_and_illegal_guesses_are_not_verified(rig, plain):
    class Illegal(Oracle):
        def draft(self, contexts):
            return [DraftTree.chain(list(b"###"), 0.99) for _ in contexts]

    [reply] = rig(Illegal([]), draft_tokens=16).run([JOBS[9]])
    assert reply.text == plain[9].text
    assert list(reply.stats.drafted_by) == ["grammar"]
    assert reply.stats.accepted_tokens == reply.stats.drafted_tokens > len(reply.token_ids) / 2


def test_a_finished_grammar_ends_the_answer_whatever_else_is_asked(rig):
    params = SamplingParams(structured_outputs={"choice": ["a"]}, min_tokens=5, ignore_eos=True)
    [reply] = rig().run([(PROMPT, params)])
    assert (reply.text, reply.finish_reason) == ("a", "stop")


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"structured_outputs": {"regex": "(a"}}, "cannot be used"),
        ({"structured_outputs": {"json": {"type": "colour"}}}, "cannot be used"),
        ({"structured_outputs": {"json": {"$ref": "https://example.invalid/schema"}}}, "cannot be used"),
        ({"structured_outputs": {"json": {"type": "array", "uniqueItems": True}}}, '"lenient": true'),
        ({"structured_outputs": {"grammar": "root ::= missing"}}, "grammar cannot be"),
        ({"structured_outputs": {"regex": "a", "starts_after": "two"}}, "one token"),
        ({"logit_bias": {999: 1}}, "logit_bias holds token id 999"),
    ],
)
def test_requests_that_cannot_be_served(rig, options, phrase):
    with pytest.raises(RequestError, match=phrase) as error:
        rig().add(PROMPT, SamplingParams(**options))
    assert "\n" not in str(error.value)


def test_faults_in_options_fail_that_request_alone(rig, plain):
    class Raising(MultinomialProcessor):
        def _process(self, logits):
            raise KeyError("oops")

    nothing = SamplingParams(structured_outputs={"choice": ["a"]}, logit_bias={97: -torch.inf})
    raised, empty, sound = rig().run(
        [(PROMPT, SamplingParams(logits_processor=Raising(1))), (PROMPT, nothing), JOBS[0]]
    )
    assert "KeyError: 'oops'" in raised.error
    assert "leave no token" in empty.error
    assert sound.token_ids == plain[0].token_ids


@pytest.mark.parametrize("job", [7, 9], ids=["logprobs", "grammar"])
def test_nan_is_not_hidden_by_options(rig, plain, tiny_folder, job):
    model = load_decoder(tiny_folder)
    forward = model.forward

    def poisoned(segments):
        logits = forward(segments)
        if len(segments) == 2 and segments[0].start > len(PROMPT):
            logits[0, 0] = torch.nan
        return logits

    model.forward = poisoned
    failed, sound = rig(model=model).run([JOBS[job], JOBS[0]])
    assert "not finite" in failed.error
    assert sound.token_ids == plain[0].token_ids


def test_n_gives_the_replies_of_consecutive_seeds_from_one_prefill(tiny_folder):
    llm, params = LLM(tiny_folder, threads=1, kv_cache_gb=0.01), SamplingParams(n=3, seed=5, max_tokens=12)
    replies = llm.generate([PROMPT, []], params)
    assert [bool(reply.error) for reply in replies] == [False] * 3 + [True] * 3
    assert [reply.stats.cached_tokens for reply in replies[:3]] == [0, 64, 64]
    singles = [llm.generate(PROMPT, replace(params, n=1, seed=seed))[0].token_ids for seed in (5, 6, 7)]
    assert [reply.token_ids for reply in replies[:3]] == singles
    assert [reply.token_ids for reply in llm.generate_each([(PROMPT, params)])] == singles


def test_grammars_pass_over_tokens_that_the_model_lacks(tiny_folder):
    backend = tokenizers.Tokenizer.from_file(str(tiny_folder / "tokenizer.json"))
    vocab_size = backend.get_vocab_size()
    backend.add_special_tokens(["[PAD]"])
    hosts = GrammarHosts(backend.to_str, vocab_size, {EOS_TOKEN_ID})
    assert hosts.compile(StructuredOutputs(choice=["[PAD]"]), None).start.forced == tuple(b"[PAD]")


def test_a_schema_on_a_real_tokenizer(smollm_folder):
    schema = {
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "population_in_millions": {"type": "integer", "minimum": 0, "maximum": 99},
        },
    }
    schema |= {"required": list(schema["properties"]), "additionalProperties": False}
    messages = [{"role": "user", "content": "Describe the capital of France as JSON."}]
    params = SamplingParams(n=4, temperature=0.5, seed=1, max_tokens=40, structured_outputs={"json": schema})
    replies, plain = (
        LLM(smollm_folder, **options).chat(messages, params) for options in ({"draft_tokens": 8}, {"draft": "none"})
    )
    assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in plain]
    assert all(list(json.loads(reply.text)) == schema["required"] for reply in replies)
    assert all(reply.stats.accepted_by["grammar"] >= 5 for reply in replies)
