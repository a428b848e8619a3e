"""Anthropic's messages."""

import json

import anthropic
import pytest

from support.scripted import CONTEXT, THINKING, THOUGHT, WEATHER, call, say
from support.servers import events_of

TOOLS = [{"name": "weather", "input_schema": WEATHER}]
CACHED = {"cache_control": {"type": "ephemeral"}}


@pytest.fixture(scope="module")
def client(agent):
    return anthropic.Anthropic(base_url=agent.url, api_key=agent.key, max_retries=0)


def user(content):
    return {"role": "user", "content": content}


def both_ways(client, content, **options):
    """The whole message, once the stream is seen to add up to the same."""
    options = {"model": "own", "max_tokens": 200, "messages": [user(content)]} | options
    whole = client.messages.create(**options)
    with client.messages.stream(**options) as stream:
        streamed = stream.get_final_message()
    gists = [
        [(block.model_dump(exclude={"id"}, exclude_none=True)) for block in one.content] for one in (whole, streamed)
    ]
    assert gists[0] == gists[1]
    assert (whole.stop_reason, whole.stop_sequence) == (streamed.stop_reason, streamed.stop_sequence)
    assert whole.usage.output_tokens == streamed.usage.output_tokens
    return whole


def prompt_of(agent, **body):
    tokens = agent.fetch("/v1/messages", {"max_tokens": 1, "return_token_ids": True} | body)[1]["prompt_token_ids"]
    assert agent.fetch("/v1/messages/count_tokens", body)[1] == {"input_tokens": len(tokens)}
    return agent.fetch("/detokenize", {"tokens": tokens})[1]["prompt"]


def test_a_turn_of_claude_code(agent):
    def send(nonce, messages):
        system = [
            f"x-anthropic-billing-header: cc_version=2.1.177.01c; cc_entrypoint=cli; cch={nonce};",
            "Be an agent.",
        ]
        schema = WEATHER | {"additionalProperties": False, "$schema": "https://json-schema.org/draft/2020-12/schema"}
        body = {
            "model": "claude-haiku-4-5-20251001",
            "system": [{"type": "text", "text": text, **CACHED} for text in system],
            "messages": messages,
            "tools": [{"name": "weather", "description": "Looks", "input_schema": schema}],
            "metadata": {"user_id": '{"session_id": "1"}'},
            "max_tokens": 128_000,
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "speed": "fast",
            "stream": True,
        }
        headers = {"anthropic-version": "2023-06-01", "anthropic-beta": "claude-code-20250219", "x-api-key": "stale"}
        return [
            one for one in events_of(agent.fetch("/v1/messages?beta=true", body, **headers)[1]) if one["type"] != "ping"
        ]

    texts = [{"type": "text", "text": "<system-reminder>A note.</system-reminder>"}, {"type": "text", "text": "Rain?"}]
    start, *events, end, stop = send("aaaaa", [user(texts)])
    assert (start["message"]["model"], end["delta"]["stop_reason"], stop) == (
        "own",
        "tool_use",
        {"type": "message_stop"},
    )
    assert "".join(one.get("delta", {}).get("partial_json", "") for one in events) == '{"city": "Bergen"}'
    use = next(one["content_block"] for one in events if one["index"] == 1) | {"input": {"city": "Bergen"}}
    thoughts = [{"type": "redacted_thinking", "data": "x"}, {"type": "thinking", "thinking": THOUGHT, "signature": "x"}]
    result = {"type": "tool_result", "tool_use_id": use["id"], "content": "cut \ud83c", "is_error": True, **CACHED}
    history = [
        user(texts),
        {"role": "assistant", "content": [*thoughts, use]},
        user([result, {"type": "text", "text": "Go on."}]),
    ]
    usage = send("bbbbb", [*history, {"role": "system", "content": "Plan first."}])[-2]["usage"]
    assert usage["cache_read_input_tokens"] > start["message"]["usage"]["input_tokens"]
    recorded = json.dumps(json.loads(agent.record.read_text().splitlines()[-1])["messages"])
    assert all(text in recorded for text in ("Be an agent.", "Error: cut", "Go on.", "Plan first."))
    assert "billing" not in recorded


def test_omitted_thinking_comes_back_through_its_signature(agent, client):
    thinking, text = both_ways(
        client, say(THINKING + "Yes."), thinking={"type": "adaptive", "display": "omitted"}
    ).content
    assert (thinking.thinking, text.text) == ("", "Yes.")
    past = {"role": "assistant", "content": [thinking.model_dump(), text.model_dump()]}
    assert THOUGHT in prompt_of(agent, messages=[user("Hi"), past, user("Why?")])


@pytest.mark.parametrize(
    ("thinking", "most"), [({"type": "enabled", "budget_tokens": 5}, 5), ({"type": "disabled"}, 0)]
)
def test_thinking_is_limited(client, thinking, most):
    message = both_ways(client, say(THINKING + "Yes."), thinking=thinking)
    thought = "".join(block.thinking for block in message.content if block.type == "thinking")
    assert (THOUGHT.startswith(thought), len(thought) <= most, bool(thought)) == (True, True, bool(most))


def test_the_reasons_to_stop(client):
    message = both_ways(client, say("One. Two."), stop_sequences=["Two"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("One. ", "stop_sequence", "Two")
    assert both_ways(client, say("One. Two."), max_tokens=2).stop_reason == "max_tokens"
    assert both_ways(client, say("One. Two.").ljust(CONTEXT - 22)).stop_reason == "model_context_window_exceeded"


@pytest.mark.parametrize("answer", ["Yes.", "", THINKING])
def test_no_tokens_only_fills_the_cache(client, answer):
    message = both_ways(client, question := f"{len(answer)} {'warm ' * 20}{say(answer)}", max_tokens=0)
    assert (message.content, message.stop_reason, message.usage.output_tokens) == ([], "max_tokens", 0)
    assert both_ways(client, question).usage.cache_read_input_tokens >= 100


@pytest.mark.parametrize(
    ("written", "value"),
    [
        (r'"\ud83c\udf27"', "🌧"),
        (r'"cut \ud83c"', "cut \ufffd"),
        ('"a\tb\nc"', "a\tb\nc"),
        ('[-1.5e3, {"a": [true, null]}]', [-1500, {"a": [True, None]}]),
    ],
)
def test_the_client_can_parse_every_part_of_the_arguments(client, written, value):
    tools = [{"name": "weather", "input_schema": {"type": "object"}}]
    message = both_ways(client, "slowly " + say(call(arguments=f'{{"city": {written}}}')), tools=tools)
    assert message.content[0].input == {"city": value}


def test_the_choice_of_tool(client):
    def kinds(answer, **choice):
        return [block.type for block in both_ways(client, say(answer), tools=TOOLS, tool_choice=choice).content]

    twice = f"Wait.\n{call()}\n{call()}"
    assert kinds(twice, type="auto") == ["text", "tool_use", "tool_use"]
    assert kinds(twice, type="auto", disable_parallel_tool_use=True) == ["text", "tool_use"]
    tools = [{"name": name, "input_schema": {"type": "object", "properties": {}}} for name in ("now", "then")]
    for choice, names in (({"type": "any"}, ("now", "then")), ({"type": "tool", "name": "then"}, ("then",))):
        message = both_ways(
            client, say("No."), tools=tools, tool_choice=choice, extra_body={"seed": 1, "thinking_token_budget": 0}
        )
        assert (message.content[0].name in names, message.content[0].input) == (True, {})
    message = both_ways(client, say(call()), tools=TOOLS, tool_choice={"type": "none"}, extra_body={"seed": 1})
    assert "tool_use" not in [block.type for block in message.content]


def test_a_schema_and_a_prefill(agent, client):
    form = {"type": "json_schema", "schema": {"enum": ["dry"]}}
    assert both_ways(client, say(THINKING), output_config={"format": form}).content[-1].text.strip() == '"dry"'
    assert prompt_of(agent, messages=[user("Hi"), {"role": "assistant", "content": "It is"}]).endswith(
        "assistant\nIt is"
    )


@pytest.mark.parametrize(
    ("answer", "max_tokens"), [(call(), 48), (call(arguments='{"city": "Bergen", oops}') + call(), 200)]
)
def test_a_broken_call_is_never_run(client, answer, max_tokens):
    @anthropic.beta_tool
    def weather(city: str = "") -> str:
        """The weather."""
        cities.append(city)
        return "wet"

    cities, options = [], {"model": "own", "max_tokens": max_tokens, "messages": [user(say(answer))]}
    [message] = [
        one.get_final_message() for one in client.beta.messages.tool_runner(tools=[weather], stream=True, **options)
    ]
    assert (message.content[0].type, message.stop_reason, cities) == ("tool_use", "max_tokens", [])
    assert client.messages.create(tools=TOOLS, **options).content[0].text.startswith("<tool_call>")


@pytest.mark.parametrize(
    ("change", "status", "kind", "phrase"),
    [
        ({"messages": [user([{"type": "image", "source": {}}])]}, 400, "invalid_request_error", "'image' is not"),
        (
            {"messages": [user([{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "document"}]}])]},
            *(400, "invalid_request_error", "'document' is not"),
        ),
        ({"tools": [{"type": "web_search_20250305", "name": "s"}]}, 400, "invalid_request_error", "'web_search_2025"),
        ({"messages": [user([{"type": "tool_result"}])]}, 400, "invalid_request_error", "content.0.tool_use_id: "),
        ({"mcp_servers": [{"name": "a"}]}, 400, "invalid_request_error", "mcp_servers: "),
        ({"messages": [user([{"type": "tool_use", "id": "1", "name": "a"}])]}, 400, "invalid_request_error", "belongs"),
        (
            {"messages": [user("x" * 5000)]},
            400,
            "invalid_request_error",
            "prompt is too long: 5018 tokens > 4095 maximum",
        ),
        ({"messages": [user("x" * 200_000)]}, 400, "invalid_request_error", "prompt is too long"),
        ({"model": "other"}, 404, "not_found_error", "no model"),
    ],
)
def test_refusals(agent, change, status, kind, phrase):
    found, body, _ = agent.fetch("/v1/messages", {"messages": [user("Hi")], "stream": True} | change)
    assert (found, body["type"], body["error"]["type"]) == (status, "error", kind)
    assert phrase in body["error"]["message"]


def test_errors_outside_the_route_and_within_a_stream(agent, client):
    for path, headers, kind in (
        ("/v1/messages", {"Authorization": "", "x-api-key": "wrong"}, "authentication_error"),
        ("/v1/messages", {"Host": "other.example"}, "permission_error"),
        ("/v1/messages", {"Content-Length": str(2**30)}, "request_too_large"),
        ("/v1/messages/batches", {}, "not_found_error"),
    ):
        body = agent.fetch(path, b"", **headers)[1]
        assert (body["type"], body["error"]["type"]) == ("error", kind)
    failing = {"messages": [user("freely")], "stream": True, "guided_choice": ["ab"], "thinking_token_budget": 0}
    *_, last = events_of(agent.fetch("/v1/messages", failing | {"logit_bias": {"98": float("-inf")}})[1])
    assert (last["type"], "leave no token" in last["error"]["message"]) == ("error", True)
