"""The official client against a real server process."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Literal

import openai
import pydantic
import pytest

from sooner import LLM, SamplingParams
from sooner.server.apis.choices import take_in_order
from support.servers import ForkedServer

HI = [{"role": "user", "content": "Hi"}]
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city",
        "parameters": {
            "type": "object",
            "properties": {"city": {"$ref": "#/$defs/city"}},
            "required": ["city"],
            "$defs": {"city": {"enum": ["Paris", "Zürich"]}},
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "get_time"}}


@pytest.fixture(scope="module")
def library(tiny):
    return LLM(tiny, draft="none", threads=1, kv_cache_gb=0.05)


def both_ways(server, **options):
    """The whole reply, after checking that the stream adds up to the same."""
    whole = server.chat(**options)
    chunks = list(server.chat(**options, stream=True, stream_options={"include_usage": True}))
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], whole.usage.total_tokens)
    assert len({chunk.id for chunk in chunks}) == 1
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        deltas, message = [part.delta for part in parts], choice.message
        assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        for field in ("content", "reasoning_content"):
            assert "".join(getattr(delta, field, None) or "" for delta in deltas) == (
                getattr(message, field, None) or ""
            )
        calls = {}
        for call in (call for delta in deltas for call in delta.tool_calls or ()):
            calls.setdefault(call.index, {"name": call.function.name, "arguments": ""})["arguments"] += (
                call.function.arguments
            )
        assert calls == dict(enumerate(call.function.model_dump() for call in message.tool_calls or ()))
        if choice.logprobs:
            assert [entry for part in parts[1:] for entry in part.logprobs.content] == choice.logprobs.content
    return whole


def forcing(text):
    return {"extra_body": {"structured_outputs": {"choice": [text]}}}


@pytest.mark.parametrize(
    ("standard", "extra"),
    [
        ({"temperature": 0}, {}),
        ({"temperature": 0.7, "top_p": 0.9, "n": 3}, {"top_k": 20, "min_p": 0.01}),
        ({"frequency_penalty": 1, "presence_penalty": -1, "logit_bias": {"97": 4}}, {"repetition_penalty": 1.2}),
        ({"stop": ["a", "zz"], "logit_bias": {"97": 5}}, {"min_tokens": 9, "include_stop_str_in_output": True}),
        ({"logit_bias": {"258": 5}}, {"ignore_eos": True, "skip_special_tokens": False, "stop_token_ids": [7]}),
        ({}, {"structured_outputs": {"regex": "한국어 🙂[a-z]{4}"}}),
    ],
)
def test_streamed_whole_and_the_library_agree(server, library, standard, extra):
    whole = both_ways(server, seed=3, max_tokens=200, **standard, extra_body=extra)
    expected = library.chat(HI, SamplingParams(seed=3, max_tokens=200, **standard, **extra))
    assert [(one.message.content, one.finish_reason) for one in whole.choices] == [
        (one.text, one.finish_reason) for one in expected
    ]
    assert whole.usage.completion_tokens == sum(len(one.token_ids) for one in expected)
    assert whole.usage.prompt_tokens == len(expected[0].prompt_token_ids)


def test_chat_logprobs(server, library):
    content = (
        both_ways(server, seed=1, max_completion_tokens=30, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    )
    [reply] = library.chat(HI, SamplingParams(seed=1, max_tokens=30, logprobs=3))
    for entry, token, expected in zip(content, reply.token_ids, reply.logprobs, strict=True):
        assert (entry.logprob, bytes(entry.bytes)) == (expected[token].logprob, library.tokenizer.token_bytes(token))
        assert [top.logprob for top in entry.top_logprobs] == sorted(
            (one.logprob for one in expected.values()), reverse=True
        )[:3]


def test_completions(server, library):
    prompts, options = ["one", "two"], {"seed": 2, "n": 2}
    expected = [reply.text for reply in library.generate(prompts, SamplingParams(max_tokens=16, **options))]
    whole = server.complete(prompts, **options)
    assert ([choice.text for choice in whole.choices], whole.usage.prompt_tokens) == (expected, 6)
    parts = [
        part
        for chunk in server.complete([list(b"one"), list(b"two")], stream=True, **options)
        for part in chunk.choices
    ]
    assert ["".join(part.text for part in parts if part.index == index) for index in range(4)] == expected


def test_scoring_a_text_with_echo(server, library):
    [choice] = server.complete("abcd", echo=True, logprobs=1, max_tokens=0).choices
    [reply] = library.generate("abcd", SamplingParams(max_tokens=1, prompt_logprobs=0))
    assert (choice.text, choice.logprobs.tokens, choice.logprobs.text_offset) == ("abcd", list("abcd"), [0, 1, 2, 3])
    assert choice.logprobs.token_logprobs == [
        None,
        *(one.logprob for entry in reply.prompt_logprobs[1:] for one in entry.values()),
    ]
    assert len(server.complete("abcd", echo=True, logprobs=0, max_tokens=2, seed=1).choices[0].logprobs.tokens) == 6
    scored = server.chat(max_tokens=1, extra_body={"prompt_logprobs": 1})
    assert len(scored.prompt_logprobs) == scored.usage.prompt_tokens


def test_prompts_are_framed_as_asked(server):
    def prompt(messages, **extra):
        reply = server.chat(messages=messages, max_tokens=1, extra_body={"return_token_ids": True, **extra})
        assert server.fetch("/tokenize", {"messages": messages, **extra})[1]["tokens"] == reply.prompt_token_ids
        return server.fetch("/detokenize", {"tokens": reply.prompt_token_ids})[1]["prompt"]

    parts = [{"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
    assert prompt(parts, add_generation_prompt=False) == "<|im_start|>system\na\nb<|im_end|>\n"
    assert prompt([*HI, {"role": "assistant", "content": "Well, "}], continue_final_message=True).endswith(
        "assistant\nWell, "
    )
    assert server.fetch("/tokenize", {"prompt": "é", "return_token_strs": True})[1]["count"] == 2


def test_a_chat_template_and_its_variables(start, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{{ a }}{{ b }}{{ messages[0].content }}<think>\n", "utf-8-sig")
    with start("--chat-template", template, "--default-chat-template-kwargs", '{"a": 1, "b": 2}') as server:
        tokens = server.fetch("/tokenize", {"messages": HI, "chat_template_kwargs": {"b": 3}})[1]["tokens"]
        assert bytes(tokens) == b"13Hi<think>"
        message = both_ways(server, seed=1, max_tokens=9, logit_bias={"97": 100}).choices[0].message
        assert (message.reasoning_content, message.content) == ("a" * 9, "")


def test_reasoning_and_calls_are_split_from_the_content(server):
    calls = "".join(
        f'<tool_call>\n{{"name": "get_weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>\n' for city in "AB"
    )
    reply = both_ways(server, tools=[WEATHER], **forcing(f"<think>\nHm.\n</think>\n\nLet me look.\n{calls}"))
    [choice] = reply.choices
    assert (choice.message.reasoning_content, choice.message.content, choice.finish_reason) == (
        "Hm.",
        "Let me look.",
        "tool_calls",
    )
    assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == [{"city": "A"}, {"city": "B"}]
    assert reply.usage.completion_tokens_details.reasoning_tokens > 0
    assert both_ways(server, tools=[WEATHER], tool_choice="none", **forcing(calls)).choices[0].message.content == calls


@pytest.mark.parametrize("seed", range(3))
def test_required_and_named_calls_are_enforced(server, seed):
    options = {"tools": [WEATHER, CLOCK], "seed": seed}
    [call] = (
        both_ways(server, tool_choice="required", parallel_tool_calls=False, **options).choices[0].message.tool_calls
    )
    assert call.function.name in ("get_weather", "get_time")
    [choice] = both_ways(server, tool_choice={"type": "function", "function": {"name": "get_time"}}, **options).choices
    assert [(call.function.name, call.function.arguments) for call in choice.message.tool_calls] == [("get_time", "{}")]
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")


def test_allowed_tools_narrow_the_choice(server):
    subset = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}}
    reply = server.chat(tools=[WEATHER, CLOCK], tool_choice=subset, seed=1, max_tokens=200)
    assert {call.function.name for call in reply.choices[0].message.tool_calls} == {"get_time"}


@pytest.mark.parametrize(
    "more", [{"required": ["b"]}, {"allOf": [{"properties": {"b": {"type": "null"}}, "required": ["b"]}]}], ids=str
)
def test_arguments_may_be_named_outside_the_properties(server, more):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {}, **more}}}
    reply = server.chat(tools=[tool], tool_choice="required", max_tokens=45)
    assert '"arguments": {"b"' in reply.choices[0].message.content


def test_a_schemas_own_options_keep_the_layout_of_a_call(server):
    schema = {"properties": {"a": {"const": [1, 2]}}, "required": ["a"], "x-guidance": {"lenient": True}}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    reply = server.chat(
        tools=[tool], tool_choice="required", parallel_tool_calls=False, max_tokens=99, logit_bias={"10": 100}
    )
    assert reply.choices[0].message.tool_calls[0].function.arguments == '{"a": [1, 2]}'


def test_streamed_choices_begin_in_order():
    ready = SimpleNamespace(has_begun=True, take=lambda index: {"index": index})
    quiet, waiting = (SimpleNamespace(has_begun=begun, take=lambda _: None) for begun in (True, False))
    assert list(take_in_order([quiet, ready, waiting, ready])) == [{"index": 1}]


def test_calls_in_llamas_style(start, tmp_path):
    template = "{{ tools | tojson }}ipython{% for m in messages %}{{ m.tool_calls | default([]) | tojson }}{% endfor %}"
    with start("--chat-template", template, "--record", record := tmp_path / "record") as server:
        message = both_ways(server, tools=[WEATHER], tool_choice="required", seed=1).choices[0].message
        assert json.loads(record.read_text().splitlines()[0])["tools"] == [WEATHER]
        arguments = json.loads(message.tool_calls[0].function.arguments)
        assert arguments["city"] in ("Paris", "Zürich")
        history = {"messages": [*HI, message.model_dump()], "tools": [WEATHER]}
        prompt = bytes(server.fetch("/tokenize", history)[1]["tokens"]).decode()
        assert "The weather in a city" in prompt
        assert f'"arguments": {json.dumps(arguments, ensure_ascii=False)}' in prompt


def test_prediction_caching_and_the_switch_show_in_the_figures(server):
    options = {"content": "A prompt that is longer than two pages.", "seed": 5, "max_tokens": 60}
    extra = {"structured_outputs": {"regex": "[a-z]{60}"}, "cache_salt": "figures"}
    plain = server.chat(**options, extra_body=extra | {"speculate": False})
    text = plain.choices[0].message.content
    assert (
        plain.metrics["speculative_decoding"]["num_draft_tokens"],
        plain.usage.prompt_tokens_details.cached_tokens,
    ) == (0, 0)

    before = [
        server.metric(f"vllm:spec_decode_num_{name}_total") for name in ("drafts", "draft_tokens", "accepted_tokens")
    ]
    prediction = {"type": "content", "content": text[:30] + "qq" + text[30:]}
    reply = server.chat(**options, prediction=prediction, extra_body=extra | {"return_guesses": True})
    details, figures = reply.usage.completion_tokens_details, reply.metrics["speculative_decoding"]
    assert reply.choices[0].message.content == text == "".join(guess["text"] for guess in reply.choices[0].guesses)
    assert (
        details.accepted_prediction_tokens
        == sum(guess["drafter"] == "prediction" for guess in reply.choices[0].guesses)
        > 40
    )
    assert details.rejected_prediction_tokens > 0
    assert reply.usage.prompt_tokens_details.cached_tokens == 48
    after = [
        server.metric(f"vllm:spec_decode_num_{name}_total") for name in ("drafts", "draft_tokens", "accepted_tokens")
    ]
    own = [figures[f"num_{name}"] for name in ("spec_steps", "draft_tokens", "accepted_draft_tokens")]
    assert [now - then for now, then in zip(after, before, strict=True)] == own
    for name in ("sooner:accepted_tokens_total", "vllm:spec_decode_num_accepted_tokens_per_pos_total"):
        assert server.metric(name, model_name=server.name) == after[2]
    assert server.metric("vllm:time_to_first_token_seconds_count", engine="0") > 1


def test_continuous_usage(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = server.chat(max_tokens=3000, stream=True, stream_options=options, extra_body={"ignore_eos": True})
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert (counts == sorted(counts), counts[0] < counts[-1] == 3000) == (True, True)


class Capital(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)
    continent: Literal["Europe", "Asia"]


def test_a_real_model(smollm_folder, tmp_path):
    with ForkedServer(smollm_folder, tmp_path / "log", "--threads", 2) as server:

        def story(seed):
            return (
                server.chat(f"Tell story {seed % 4}.", seed=seed, temperature=0.9, max_tokens=12)
                .choices[0]
                .message.content
            )

        with ThreadPoolExecutor(32) as pool:
            crowded = list(pool.map(story, range(32)))
        assert len(set(crowded)) > 8
        server.wait_until_idle()
        assert [story(seed) for seed in (0, 17, 31)] == [crowded[seed] for seed in (0, 17, 31)]
        params = SamplingParams(seed=17, temperature=0.9, max_tokens=12)
        assert (
            LLM(smollm_folder, draft="none").chat([{"role": "user", "content": "Tell story 1."}], params)[0].text
            == crowded[17]
        )

        messages = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
        parsed = server.client.chat.completions.parse(
            model=server.name, messages=messages, response_format=Capital, temperature=0
        )
        assert parsed.choices[0].message.parsed.city == "Paris"

        messages = [{"role": "user", "content": "What is the weather in Paris?"}]
        options = {"tools": [WEATHER], "temperature": 0, "max_tokens": 40}
        asking = (
            server.chat(messages=messages, tool_choice="required", parallel_tool_calls=False, **options)
            .choices[0]
            .message
        )
        [call] = asking.tool_calls
        assert json.loads(call.function.arguments) == {"city": "Paris"}
        messages += [
            asking,
            {"role": "tool", "tool_call_id": call.id, "content": "It is 23 degrees and sunny in Paris."},
        ]
        answer = server.chat(messages=messages, **options, logprobs=True, extra_body={"return_token_ids": True})
        prompt = server.fetch("/detokenize", {"tokens": answer.prompt_token_ids})[1]["prompt"]
        assert all(
            part in prompt for part in ("The weather in a city", '{"city": "Paris"}', "<tool_response>\nIt is 23")
        )
        assert math.isfinite(answer.choices[0].logprobs.content[0].logprob)
        with pytest.raises(openai.NotFoundError, match="no model 'other'"):
            server.client.models.retrieve("other")
