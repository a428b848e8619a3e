"""What a call takes, and what its replies and pieces hold."""

import dataclasses
import json
import pickle
from html.parser import HTMLParser

import pydantic
import pytest

from sooner import OptionError, Reply, RequestError, SamplingParams
from support.scripted import THINKING, THOUGHT, WEATHER, call, say

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]
STRICT = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER, "strict": True}}]
SHORT = {"seed": 1, "max_tokens": 12, "ignore_eos": True}


def asking(answer):
    return [{"role": "user", "content": say(answer)}]


def ids(replies):
    return [reply.token_ids for reply in replies]


def test_a_string_is_a_users_message(llm):
    one, two = (ids(llm.chat([{"role": "user", "content": text}], **SHORT)) for text in ("one", "two"))
    assert ids(llm.chat("one", **SHORT)) == one != two
    assert ids(llm.chat(["one", [{"role": "user", "content": "two"}]], **SHORT)) == one + two


def test_keywords_change_the_given_params_or_else_the_models_defaults(llm):
    with_default, without = (ids(llm.generate("a", SamplingParams(**SHORT, top_k=k))) for k in (3, 0))
    assert ids(llm.generate("a", **SHORT)) == with_default != without
    assert ids(llm.generate("a", sampling_params=SamplingParams(max_tokens=2), **SHORT)) == without
    each = [SamplingParams(top_k=3), SamplingParams()]
    assert ids(llm.generate(["a", "a"], sampling_params=each, **SHORT)) == with_default + without
    assert [[piece.token_id for piece in llm.stream("a", **SHORT)]] == with_default


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"max_token": 1}, "did you mean 'max_tokens'"),
        ({"enable_thinkng": False}, "did you mean 'enable_thinking'"),
        ({"add_generation_prompt": False}, "chat_template_kwargs="),
        ({"response_format": {}}, "as structured_outputs"),
        ({"stream": True}, "the method stream"),
        ({"chat_template_kwargs": "x"}, "must be a dict"),
        ({"draft": "none"}, "when the model is loaded"),
        ({"temperature": -1}, "temperature must be"),
        ({"params": SamplingParams(), "sampling_params": SamplingParams()}, "give one of them"),
    ],
)
def test_a_wrong_keyword_fails_the_whole_call_with_a_remedy(llm, options, remedy):
    with pytest.raises(OptionError, match=remedy):
        llm.chat(["a", "b"], **options)


def test_tools_need_a_conversation(llm):
    with pytest.raises(OptionError, match="use chat"):
        llm.generate("a", tools=TOOLS)
    with pytest.raises(RequestError, match="need a conversation"):
        llm.stream("a", tools=TOOLS)


@pytest.mark.parametrize(("limit", "names"), [(200, ["weather"]), (70, [])])
def test_pieces_add_up_to_the_parts_of_the_reply(llm, script, limit, names):
    messages = asking(f"{THINKING}Wait.\n{call()}")
    [whole], pieces = (use(messages, tools=TOOLS, max_tokens=limit) for use in (llm.chat, llm.stream))
    pieces = list(pieces)
    streamed = pieces[-1].reply
    assert "".join(pieces) == streamed.text == whole.text
    assert "".join(piece.reasoning for piece in pieces) == streamed.reasoning == whole.reasoning == THOUGHT
    assert "".join(piece.content for piece in pieces) == streamed.content == whole.content
    assert [one for piece in pieces for one in piece.tool_calls] == streamed.tool_calls
    assert [one.name for one in streamed.tool_calls] == [one.name for one in whole.tool_calls] == names
    assert ('{"city"' in whole.content) == (not names), "a call that is cut short is content"


def test_reasoning_is_switched_off_even_if_the_template_has_no_switch(llm, script):
    [on], [off] = (llm.chat(say(THINKING), enable_thinking=one, max_tokens=30) for one in (True, False))
    assert (on.reasoning, off.reasoning) == (THOUGHT, "")


def test_a_pydantic_class_gives_an_instance_or_says_why_not(llm, script):
    class Person(pydantic.BaseModel):
        age: int

        @pydantic.field_validator("age")
        @classmethod
        def _is_born(cls, age):
            assert age >= 0, "not born"
            return age

    good, bad = (asking(f"<think>{THOUGHT}</think>" + json.dumps({"age": age})) for age in (42, -1))
    *_, last = llm.stream(good, structured_outputs={"json": Person})
    fits, fails = llm.chat([good, bad], structured_outputs=Person)
    assert fits.parsed == last.reply.parsed == Person(age=42)
    assert json.loads(json.dumps(fits.to_dict()))["text"] == '{"age": 42}'
    assert llm.chat(good, structured_outputs={"json": Person.model_json_schema()})[0].parsed == {"age": 42}
    assert llm.chat(good, structured_outputs=Person, tools=TOOLS)[0].parsed == Person(age=42)
    assert llm.chat(asking(call()), structured_outputs=Person, tools=TOOLS)[0].parsed is None
    assert llm.chat(good)[0].parsed is None
    [stopped] = llm.chat(good, structured_outputs=Person, stop="4")
    [cut] = llm.chat(say("1234"), structured_outputs={"json": {"type": "integer"}}, max_tokens=2)
    assert cut.text == "12"
    for reply, cause in (
        (fails, "not born"),
        (stopped, "the stop '4'"),
        (pickle.loads(pickle.dumps(cut)), "max_tokens"),
    ):
        with pytest.raises(RequestError, match=cause):
            _ = reply.parsed


def test_a_validator_that_breaks_costs_only_its_own_reply(llm, script):
    class Share(pydantic.BaseModel):
        parts: int

        @pydantic.field_validator("parts")
        @classmethod
        def _per_part(cls, parts):
            return 12 // parts

    broken, good = llm.chat([say('{"parts": 0}'), say('{"parts": 4}')], structured_outputs=Share)
    assert good.parsed.parts == 3
    with pytest.raises(RequestError, match="by zero"):
        _ = broken.parsed
    assert json.loads(json.dumps(dataclasses.asdict(broken)))["text"] == '{"parts": 0}'


@pytest.mark.parametrize("stop", ["END", "<|im_start|>"])
def test_the_models_stop_strings_hold_where_a_strict_tool_leaves_the_text_free(llm, script, stop):
    [reply] = llm.chat(say(f"Hi{stop}more"), tools=STRICT, max_tokens=20)
    assert (reply.content, reply.finish_reason) == ("Hi", "stop")


def test_they_do_not_cut_a_required_call(llm, script):
    [reply] = llm.chat(say(call(arguments='{"city": "END"}')), tools=STRICT, tool_choice="required", max_tokens=99)
    assert reply.tool_calls[0].arguments == '{"city": "END"}'


def test_a_reply_prints_as_its_text_and_its_repr_is_one_line(llm, script):
    [reply] = llm.chat(say("line\n" * 30))
    assert str(reply) == f"{reply}" == "line\n" * 30
    assert repr(reply) == "<Reply '" + "line\\n" * 12 + "'... (151 tokens, 0 guessed)>"
    assert repr(Reply(error="empty")) == "<Reply error='empty'>"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.guessed, self._is_guess = set(), "", "", False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self._is_guess = tag == "span"

    def handle_endtag(self, tag):
        self._is_guess = False

    def handle_data(self, text):
        self.text += text
        self.guessed += text * self._is_guess


def test_a_notebook_shows_the_guessed_tokens_and_text_stays_text(llm, script):
    answer = 'See <img src=x onerror="f()"> &amp; </pre><b>this'
    pieces = list(llm.stream(asking(answer), prediction=answer))
    guessed = "".join(piece for piece in pieces if piece.drafter)
    assert 0 < len(guessed) < len(answer)
    for reply in (pieces[-1].reply, *llm.chat(say(answer), prediction=answer)):
        page = Page(reply._repr_html_())
        assert (page.tags, page.guessed) == ({"pre", "span"}, guessed + "prediction")
        assert page.text.startswith("\n" + answer)
    assert Page(Reply(error="<i>")._repr_html_()).tags == {"pre"}
