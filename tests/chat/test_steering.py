"""Grammars and budgets in each format, on a random model that would write anything it may."""

import json
from dataclasses import asdict, make_dataclass, replace
from types import SimpleNamespace

import jsonschema
import pytest

from sooner import LLM, SamplingParams
from sooner.chat.job import ChatJob, Tool
from sooner.chat.prompter import Prompter
from sooner.drafters.fixed_text import FixedText, with_fixed_text
from sooner.drafters.neural.neural_drafter import NeuralDrafter
from sooner.errors import RequestError
from sooner.replies import Reply
from sooner.text.formats.calls import WrittenCall
from sooner.tree import DraftTree
from support.engines import Adversary
from support.formats import EDIT, HI, NOW, TEMPLATES, tokenizer_of
from support.tiny import save_tiny_model

SHORT = {"type": "string", "maxLength": 3}
PLACE = {
    "type": "object",
    "properties": {"city": {"enum": ["Bergen", "Lima"]}, "zone": SHORT},
    "required": ["city"],
    "additionalProperties": False,
}
BOOK = Tool(
    "book",
    parameters={
        "type": "object",
        "properties": {
            "where": {"$ref": "#/$defs/Place"},
            "code": {"type": "string", "pattern": "^[a-c]{2}/[0-9]$"},
            "day": {"type": "string", "format": "date"},
            "nights": {"type": "integer", "minimum": 1, "maximum": 30},
            "note": {"anyOf": [SHORT, {"type": "null"}]},
            "paid": {"type": "boolean"},
            "guests": {"type": "array", "items": SHORT, "maxItems": 2},
            "kind": {"const": "room"},
        },
        "required": ["where", "code", "day", "nights", "note", "guests"],
        "additionalProperties": False,
        "$defs": {"Place": PLACE},
    },
    strict=True,
)
YES_OR_NO = {"json": {"enum": ["yes", "no"]}}


class Rig:
    def __init__(self, folder, family, markers):
        save_tiny_model(folder, vocab_size=272, max_position_embeddings=4096)
        tokenizer_of(folder, family, markers)
        self.llm = LLM(folder, draft="ngram", draft_tokens=6, threads=1, kv_cache_gb=0.02)
        self.tokenizer, self.form, self.ids = (
            self.llm.tokenizer,
            self.llm.tokenizer.format,
            self.llm.tokenizer.added_ids,
        )

    def ask(self, job=None, **options):
        """Speculation must change nothing."""
        params = SamplingParams(**{"seed": 1, "max_tokens": 600, "thinking_token_budget": 4} | options)
        prepared = Prompter(self.tokenizer, 4096).chat(replace(job or ChatJob(messages=HI), params=params))
        both = [prepared.params, replace(prepared.params, speculate=False)]
        self.reply, plain = self.llm.generate([prepared.tokens] * 2, both)
        if self.reply.error:
            raise RequestError(self.reply.error)
        assert self.reply.token_ids == plain.token_ids
        return self.reply


@pytest.fixture(scope="module")
def rig_for(tmp_path_factory):
    made = {}

    def get(family, markers="special"):
        if (family, markers) not in made:
            made[family, markers] = Rig(tmp_path_factory.mktemp("rig"), family, markers)
        return made[family, markers]

    yield get
    for rig in made.values():
        rig.llm.close()


@pytest.mark.parametrize(
    ("family", "markers"), [*((one, "special") for one in TEMPLATES), ("qwen_xml", "text"), ("gemma4", "text")]
)
def test_a_required_call_fits_its_schema(rig_for, family, markers):
    rig = rig_for(family, markers)
    for seed in range(2):
        [call] = rig.ask(ChatJob(messages=HI, tools=[BOOK, NOW], forced_tool="book"), seed=seed).tool_calls
        jsonschema.validate(json.loads(call.arguments), BOOK.parameters, format_checker=jsonschema.FormatChecker())
        assert rig.reply.stats.accepted_by["grammar"] > 30


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_strict_tool_is_enforced_only_once_it_is_called(rig_for, family):
    rig, job = rig_for(family), ChatJob(messages=HI, tools=[BOOK], several_calls=False)
    opening = {"llama": "<|python_tag|>"}.get(family, rig.form.calls.opening)
    bias = {rig.ids[opening]: 50} if opening else {ord("c"): 10, ord(" "): 20}  # "commentary to="
    [call] = rig.ask(job, logit_bias=bias).tool_calls
    jsonschema.validate(json.loads(call.arguments), BOOK.parameters)
    answer = rig.ask(job, logit_bias={ord("f"): 50}, max_tokens=50)
    assert (set(answer.content), answer.tool_calls) == ({"f"}, [])


def test_a_strict_tool_is_enforced_after_a_marker_that_is_plain_text(rig_for):
    rig = rig_for("qwen_xml", "text")
    prepared = Prompter(rig.tokenizer, 4096).chat(ChatJob(messages=HI, tools=[BOOK]))
    request = rig.llm._engine.prepare(prepared.tokens, prepared.params)
    assert bytes(request.policy.grammar.at(list(b"So <tool_call>")).allowed.forced).startswith(b"\n<function=book>")
    request.policy.grammar.release()


@pytest.mark.parametrize("family", ["hermes", "gemma4", "mistral", "harmony"])
def test_a_schema_applies_after_the_reasoning(rig_for, family):
    rig = rig_for(family)
    bias = {rig.ids[rig.form.thinking.markers[0]]: 10, rig.tokenizer.eos_token_id: 90, ord("a"): 50}
    answer = rig.ask(structured_outputs=YES_OR_NO, logit_bias=bias, thinking_token_budget=30)
    assert json.loads(answer.content) in ("yes", "no")
    assert answer.reasoning.endswith("a" * 20)


def test_a_model_may_answer_in_a_schema_without_reasoning(rig_for):
    rig = rig_for("hermes")
    assert rig.ask(structured_outputs=YES_OR_NO, logit_bias={ord('"'): 50}).reasoning == ""


@pytest.mark.parametrize("markers", ["special", "text"])
@pytest.mark.parametrize("budget", [0, 1, 9])
def test_a_budget_closes_the_reasoning(rig_for, markers, budget):
    rig = rig_for("qwen_xml", markers)
    job = ChatJob(
        messages=[*HI, {"role": "assistant", "content": "<think>"}], template_variables={"continue_final_message": True}
    )
    answer = rig.ask(job, thinking_token_budget=budget, logit_bias={ord("a"): 50}, max_tokens=40)
    assert (answer.reasoning, set(answer.content)) == ("a" * budget, {"a"})


def test_a_budget_leaves_an_answer_without_reasoning_alone(rig_for):
    assert rig_for("hermes").ask(logit_bias={ord("a"): 50}, max_tokens=20).content == "a" * 20


@pytest.mark.parametrize(("effort", "budget"), [("none", 0), ("low", 1024), ("high", None)])
def test_an_effort_that_the_template_does_not_know_is_a_budget(rig_for, effort, budget):
    prepared = Prompter(rig_for("hermes").tokenizer, 4096).chat(ChatJob(messages=HI, effort=effort))
    assert prepared.params.thinking_token_budget == budget


def test_a_call_may_be_forbidden(rig_for):
    rig, job = rig_for("hermes"), ChatJob(messages=HI, tools=[NOW], tool_choice="none")
    assert rig.ask(job, logit_bias={rig.ids["<tool_call>"]: 90, ord("a"): 50}, max_tokens=3).content == "aaa"


@pytest.mark.parametrize("family", ["hermes", "qwen_xml"])
def test_what_cannot_be_enforced_is_refused_only_of_a_strict_tool(rig_for, family):
    schema = {"properties": {"to": SHORT | {"pattern": r"^(?!\.)a"}}, "required": ["to"]}
    job = ChatJob(messages=HI, tools=[Tool("send", parameters=schema)], forced_tool="send")
    assert len(rig_for(family).ask(job).tool_calls) == 1
    with pytest.raises(RequestError, match="look-a"):
        rig_for(family).ask(replace(job, tools=[replace(job.tools[0], strict=True)]))


@pytest.mark.parametrize("markers", ["special", "added"])
def test_a_schema_may_spell_an_added_token(rig_for, markers):
    rig = rig_for("hermes", markers)
    answer = rig.ask(structured_outputs={"json": {"enum": ["the <think> tag"]}}, logit_bias={ord('"'): 50})
    assert answer.content == '"the <think> tag"'


def test_a_calls_fixed_text_is_guessed_without_a_grammar(rig_for):
    rig, job = rig_for("qwen_xml"), ChatJob(messages=HI, tools=[EDIT])
    prepared = Prompter(rig.tokenizer, 4096).chat(job)
    fixed = FixedText(prepared.tokens.outline.fixed_texts, rig.ids.values())
    written = rig.form.calls.write([WrittenCall("edit", {"text": "@"})])
    head, tail = map(rig.tokenizer.encode, written.split("@"))
    assert (fixed.after([7, *head[:1]]), fixed.after([7, *tail[:2]]), fixed.after([7, 8])) == (head[1:], tail[2:], [])
    rig.ask(job, logit_bias={rig.ids["<tool_call>"]: 50}, max_tokens=9)
    assert rig.reply.stats.drafted_by["format"] > 0
    assert "format" not in rig.reply.stats.accepted_by


def test_other_guesses_stay_beside_and_below_the_fixed_text():
    tree = with_fixed_text(DraftTree([1, 5, 2, 3], [-1, -1, 0, 2], [1, 0.3, 0.5, 0.4], ["a"] * 4), [1, 2])
    assert (tree.tokens, tree.parents, tree.sources) == ([1, 2, 5, 3], [-1, 0, -1, 1], ["format", "format", "a", "a"])


def test_the_library_completes_a_tool_loop(rig_for):
    llm, tools = rig_for("gemma4").llm, [{"type": "function", "function": {"name": "f", "parameters": PLACE}}]
    named = {"type": "function", "function": {"name": "f"}}
    [reply] = llm.chat(HI, SamplingParams(seed=1, thinking_token_budget=0), tools=tools, tool_choice=named)
    [call] = reply.tool_calls
    assert (call.name, reply.content, reply.to_dict()["tool_calls"]) == ("f", "", [call.to_dict()])
    history = [*HI, {"role": "assistant", "tool_calls": [call.to_dict()]}, {"role": "tool", "content": "Rain"}]
    [reply] = llm.chat(history, SamplingParams(max_tokens=1), tools=tools)
    assert "<|tool_call>call:f{city:" in llm.tokenizer.decode(reply.prompt_token_ids, skip_special_tokens=False)
    with pytest.raises(RequestError, match=r"tools\.0\.function"):
        llm.chat(HI, tools=[{"name": "f"}])


def test_the_library_keeps_the_reasoning_apart_and_the_text_whole(rig_for):
    llm, params = (
        rig_for("qwen_xml").llm,
        SamplingParams(thinking_token_budget=2, logit_bias={ord("a"): 50}, max_tokens=5),
    )
    history = [*HI, {"role": "assistant", "content": "<think>"}]
    options = {"chat_template_kwargs": {"continue_final_message": True}}
    *_, last = llm.stream(history, params, **options)
    for reply in (last.reply, *llm.chat(history, params, **options)):
        assert (reply.reasoning, reply.content, reply.text) == ("aa", "aa", "aa</think>aa")


@pytest.mark.parametrize(("family", "opens"), [("harmony", 9), ("hermes", 90), ("hermes", -90)])
@pytest.mark.parametrize("stop", [(), "\n!"])
def test_the_librarys_text_is_just_what_the_callers_grammar_describes(rig_for, family, opens, stop):
    rig = rig_for(family)
    bias = {rig.ids[rig.form.thinking.markers[0]]: opens, ord("a"): 120, ord("\n"): 100 * (opens > 0)}
    params = SamplingParams(structured_outputs={"choice": [" é"]}, thinking_token_budget=2, logit_bias=bias, stop=stop)
    pieces = list(rig.llm.stream(HI, params))
    for reply in (pieces[-1].reply, *rig.llm.chat(HI, params)):
        assert (reply.reasoning, reply.text, "".join(pieces)) == ("aa" * (opens > 0), " é", " é")
    [piece] = rig.llm.stream(HI, replace(params, max_tokens=1, logprobs=0))
    assert piece == piece.reply.text == " " * (opens < 0)
    assert piece.token_id in piece.logprobs


def test_a_reply_has_its_content_in_json_even_if_it_only_lacks_markers():
    assert Reply("<think></think>Hi", content="Hi").to_dict()["content"] == "Hi"
    assert "content" not in Reply("Hi", content="Hi").to_dict()


def test_the_ids_of_a_chat_are_a_plain_list_that_may_be_added_to(rig_for):
    llm = rig_for("harmony").llm
    ids = llm.tokenizer.encode_chat(HI)
    ids += llm.tokenizer.encode("<|channel|>final<|message|>", add_special_tokens=False)
    assert asdict(make_dataclass("Sample", ["ids"])(ids)) == {"ids": ids}
    [reply] = llm.generate([ids], SamplingParams(structured_outputs=YES_OR_NO, max_tokens=9))
    assert json.loads(reply.text) in ("yes", "no")


@pytest.mark.parametrize("markers", ["special", "text"])
def test_an_answer_is_free_to_end_before_starts_after(rig_for, markers):
    rig = rig_for("qwen_xml", markers)
    reply = rig.ask(structured_outputs={"regex": "a", "starts_after": "!"}, logit_bias={rig.tokenizer.eos_token_id: 90})
    assert (reply.text, reply.finish_reason) == ("", "stop")


def test_a_stop_string_in_leading_whitespace_counts_as_any_other(rig_for):
    rig, options = rig_for("hermes"), {"stop": "\n", "logit_bias": {10: 50, ord("a"): 49}, "temperature": 0}
    assert rig.ask(max_tokens=1, **options).finish_reason == "stop"
    reply = rig.ask(structured_outputs={"choice": ["\n\nab\nc"]}, min_tokens=2, **options)
    assert (reply.text, reply.stop_reason) == ("\n\nab", "\n")


def test_a_budget_leaves_an_answer_alone_that_spells_the_marker(rig_for):
    rig = rig_for("hermes")
    reply = rig.ask(
        thinking_token_budget=8,
        structured_outputs={"regex": "[<(][tu][hx][iy][no][kl][>)]a{9}"},
        logit_bias=dict.fromkeys(b"<think>", 40) | {rig.ids["<think>"]: -90},
    )
    assert reply.content == "<think>" + "a" * 9


def test_guesses_across_the_reasonings_end_meet_the_same_grammar(rig_for):
    rig = rig_for("hermes")
    params = SamplingParams(structured_outputs={"choice": ["\n\nabc"]})
    request = rig.llm._engine.prepare(rig.tokenizer.outlined_chat(HI, {}), params)
    request.tokens += [rig.ids["<think>"], rig.ids["</think>"]]
    assert bytes(request.policy.grammar.at(b"\n\n").allowed.forced) == b"\nabc"  # The first is a gap.
    request.policy.grammar.release()


def test_samples_are_not_left_to_the_device_where_a_budget_ends(rig_for):
    rig = rig_for("hermes")
    request = rig.llm._engine.prepare(rig.tokenizer.outlined_chat(HI, {}), SamplingParams(thinking_token_budget=3))

    def is_left(depth):
        context = SimpleNamespace(max_nodes=depth)
        builder = SimpleNamespace(policy=request.policy, context=context, max_depth=depth, branches=False)
        return NeuralDrafter._needs_no_tokens(SimpleNamespace(samples=True), builder)

    assert (is_left(3), is_left(4)) == (True, False)


@pytest.mark.parametrize("family", ["hermes", "harmony"])
def test_steering_holds_with_wrong_drafters_and_under_each_verifier(tmp_path, family):
    rig = Rig(tmp_path, family, "special")
    bias = {rig.ids[rig.form.thinking.markers[0]]: 9, rig.ids[rig.form.thinking.closing]: 2, 10: 3}
    structures = [{"regex": r'\n{0,3}"[ab]{4}"'}] * 8 + [None] * 4
    params = [
        SamplingParams(seed=seed, thinking_token_budget=seed, structured_outputs=one, logit_bias=bias, max_tokens=70)
        for seed, one in enumerate(structures)
    ]
    expected = rig.llm.chat([HI] * 12, [replace(one, speculate=False) for one in params])
    rig.llm.close()
    options = {"threads": 1, "kv_cache_gb": 0.02, "draft_tokens": 12}
    with LLM(tmp_path, draft=[Adversary(expected), tmp_path], **options) as llm:
        replies = llm.chat([HI] * 12, params)
    assert [one.token_ids for one in replies] == [one.token_ids for one in expected]
    assert sum(one.stats.accepted_tokens for one in replies) > 50
    opening = len(rig.tokenizer.encode(rig.form.thinking.opening, add_special_tokens=False))
    for verifier in ("rejection", "block"):
        with LLM(tmp_path, draft=tmp_path, verifier=verifier, **options | {"draft_tokens": 4}) as llm:
            replies = llm.chat([HI] * 8, params[:8])
        assert any(one.reasoning for one in replies)
        for budget, reply in enumerate(replies):
            assert len(json.loads(reply.content)) == 4
            if reply.reasoning:
                assert rig.ids[rig.form.thinking.closing] in reply.token_ids[: opening + budget + 1]


def test_only_the_start_of_a_very_long_fixed_text_is_guessed():
    assert len(FixedText([[], [1, *[2] * 50_000]], [1]).after([1])) < 128
