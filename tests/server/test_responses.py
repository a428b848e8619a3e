"""OpenAI's responses, and their store."""

import itertools
import json

import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent
from server.test_refusals import assert_refused

from sooner.server.apis.responses_store import Shelf
from sooner.server.errors import ApiError
from support.scripted import THINKING, THOUGHT, WEATHER, call, say
from support.servers import events_of

PATH = "/v1/responses"
FUNCTION = {"type": "function", "name": "weather", "description": "Looks", "strict": False, "parameters": WEATHER}
PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def stream(agent, **body):
    """Its events, which must be as OpenAI's client declares them."""
    events = events_of(agent.fetch(PATH, body | {"stream": True})[1])
    assert [EVENT.validate_python(event).sequence_number for event in events] == list(range(len(events)))
    return events


def last_asked(agent):
    return json.loads(agent.record.read_text().splitlines()[-1])


def message(role, text):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}


def test_the_events_come_in_order_and_add_up(agent):
    events = stream(agent, input=say(f"{THINKING}Wait.\n{call()}"), tools=[FUNCTION])
    kinds = [event["type"].removeprefix("response.") for event in events if event["type"] != "response.in_progress"]
    assert [kind for kind, _ in itertools.groupby(kinds)] == [
        "created",
        *("output_item.added", "content_part.added", "reasoning_text.delta", "reasoning_text.done"),
        *("content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta", "output_text.done"),
        *("content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done"),
        "completed",
    ]
    texts = ["".join(one.get("delta", "") for one in events if one.get("output_index") == place) for place in range(3)]
    thought, text, called = (response := events[-1]["response"])["output"]
    assert texts == [thought["content"][0]["text"], text["content"][0]["text"], called["arguments"]]
    assert texts == [THOUGHT, "Wait.", '{"city": "Bergen"}']
    assert 0 < response["usage"]["output_tokens_details"]["reasoning_tokens"] < response["usage"]["output_tokens"]
    assert agent.fetch(f"{PATH}/{response['id']}")[1] == response
    with pytest.raises(openai.BadRequestError, match="cannot be streamed"):
        agent.client.responses.retrieve(response["id"], stream=True)


def test_a_turn_of_codex(agent):
    patch = '*** Begin Patch\n+"a"\n*** End Patch'
    answer = THINKING + call("apply_patch", json.dumps({"input": patch})) + "\n" + call("mcp__sky__weather")
    body = {
        "model": "own",
        "instructions": "Be an agent.",
        "input": [message("developer", "Ask first."), message("user", "<cwd>/a</cwd>"), message("user", say(answer))],
        "tools": [
            FUNCTION,
            PATCH,
            {"type": "namespace", "name": "mcp__sky", "description": "Sky", "tools": [FUNCTION]},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"effort": "high", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "1",
        "text": {"verbosity": "low"},
        "client_metadata": {"session_id": "1"},
    }
    events = stream(agent, **body)
    thought, custom, function = [one["item"] for one in events if one["type"] == "response.output_item.done"]
    assert (custom["type"], custom["name"], custom["input"]) == ("custom_tool_call", "apply_patch", patch)
    assert (function["namespace"], function["name"]) == ("mcp__sky", "weather")
    assert "start: /.+/" in last_asked(agent)["tools"][1]["function"]["description"]
    assert agent.fetch(f"{PATH}/{events[-1]['response']['id']}")[0] == 404

    outputs = [
        {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "cut \ud83c"},
        {
            "type": "function_call_output",
            "call_id": function["call_id"],
            "output": [{"type": "input_text", "text": "wet"}],
        },
    ]
    body["input"] += [thought | {"content": None}, custom, function, *outputs]
    first, second = events[-1]["response"], stream(agent, **body)[-1]["response"]
    assert second["output"][0]["content"][0]["text"] == "It is wet"
    assert second["usage"]["input_tokens_details"]["cached_tokens"] > first["usage"]["total_tokens"] - 32
    assert agent.fetch(f"{PATH}/input_tokens", body)[1]["input_tokens"] == second["usage"]["input_tokens"]


def test_a_cut_call_cannot_be_run(agent):
    *_, done, last = stream(agent, input=say(call()), tools=[FUNCTION], max_output_tokens=48)
    assert (done["item"]["status"], last["type"]) == ("incomplete", "response.incomplete")
    assert last["response"]["incomplete_details"] == {"reason": "max_output_tokens"}
    with pytest.raises(json.JSONDecodeError):
        json.loads(done["item"]["arguments"])
    patch = say(call("apply_patch", '{"input": "remove the old files"}'))
    items = [one["item"] for one in stream(agent, input=patch, tools=[PATCH], max_output_tokens=58) if "item" in one]
    assert {item["type"] for item in items} == {"message"}


def test_a_schema_an_effort_and_a_forced_call(agent):
    class Sky(pydantic.BaseModel):
        wet: bool

    responses = agent.client.responses
    assert responses.parse(input=say(THINKING + '{"wet": true}'), text_format=Sky).output_parsed == Sky(wet=True)
    quiet = responses.create(input=say(THINKING), reasoning={"effort": "none"})
    assert "reasoning" not in [item.type for item in quiet.output]
    tools = [FUNCTION, {"type": "function", "name": "now"}]
    allowed = {"type": "allowed_tools", "mode": "required", "tools": tools[1:]}
    for choice in (tools[1], allowed):
        assert responses.create(input="Hi", tools=tools, tool_choice=choice).output[-1].name == "now"


def test_stored_responses_are_private_and_can_be_deleted(agent):
    responses, other = agent.client.responses, agent.client.with_options(api_key="second").responses
    first = responses.create(input=say("One."), instructions="Only once.")
    second = responses.create(input=say("Two."), previous_response_id=first.id)
    reference = {"type": "item_reference", "id": first.output[0].id}
    responses.create(input=[message("user", "a"), reference, message("user", say(""))], previous_response_id=second.id)
    contents = [one["content"] for one in last_asked(agent)["messages"]]
    assert contents == [say("One."), "One.", say("Two."), "Two.", "a", "One.", say("")]

    for attempt in (other.retrieve, other.delete, lambda _: other.create(input=[reference])):
        with pytest.raises(openai.NotFoundError):
            attempt(first.id)
    following = {"input": "Hi", "previous_response_id": second.id}
    assert (
        agent.fetch(PATH, following, Authorization="Bearer second")[1]["error"]["code"] == "previous_response_not_found"
    )
    responses.delete(first.id)
    assert agent.fetch(PATH, following)[1]["error"]["code"] == "previous_response_not_found"


def test_the_store_grows_as_the_text_does_and_keeps_the_chain_in_use():
    def keep(name, previous=None):
        shelf.keep({"id": name, "previous_response_id": previous, "output": [{"id": f"of {name}"}]}, b"x" * 1000)

    shelf = Shelf(250_000)
    for turn in range(100):
        keep(f"turn {turn}", f"turn {turn - 1}" if turn else None)
        keep(f"other {turn}")
        assert shelf.size <= 250_000
    assert len(shelf.history("turn 99")) == 200
    for gone in (lambda: shelf.get("other 0"), lambda: shelf.item("of other 0")):
        with pytest.raises(ApiError, match="pushed out"):
            gone()


def test_a_stream_fails_as_codex_and_the_client_expect(agent):
    *_, last = stream(
        agent, input="freely", guided_choice=["ab"], thinking_token_budget=0, logit_bias={"98": float("-inf")}
    )
    assert (last["type"], "leave no token" in last["response"]["error"]["message"]) == ("response.failed", True)
    *_, last = events_of(agent.fetch(PATH, {"input": "x" * 5000, "stream": True})[1])
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")
    with pytest.raises(openai.APIError, match="maximum context length") as raised:
        list(agent.client.responses.create(input="x" * 5000, stream=True))
    assert raised.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"tools": [{"type": "web_search", "external_web_access": False}]}, "'web_search' is not supported"),
        ({"tool_choice": {"type": "file_search"}}, "'file_search' is not supported"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "'input_image' is not supported"),
        ({"input": [{"type": "computer_call"}]}, "'computer_call' is not supported"),
        ({"background": True}, "background: "),
        ({"conversation": "conv_1"}, "conversation: "),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"tools": [FUNCTION, FUNCTION]}, "one name"),
        ({"input": []}, "empty"),
        ({"input": [1]}, "input.0"),
        ({"n": 2}, "n: "),
        ({"system": "Be kind."}, "use instructions"),
        ({"messages": [{"role": "user", "content": "Hi"}]}, "use input"),
        ({"tools": [{"type": "function", "function": {"name": "a"}}]}, "tools.0.name: Field required"),
        ({"tool_choice": {"type": "function", "function": {"name": "a"}}}, "tool_choice.name: Field required"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "input.0.call_id: Field required"),
    ],
)
def test_refusals(agent, change, phrase):
    assert_refused(agent.fetch(PATH, {"input": "Hi"} | change), 400, phrase)
