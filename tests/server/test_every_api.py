"""What holds whichever protocol is spoken."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from server.test_refusals import assert_refused

from sooner.server.replicas.front import Front
from sooner.server.replicas.pool import LostReplicaError
from sooner.server.settings import ServerSettings
from support.scripted import WEATHER, call, say
from support.servers import events_of

CHAT, COMPLETIONS, MESSAGES, RESPONSES = (
    f"/v1/{one}" for one in ("chat/completions", "completions", "messages", "responses")
)
PATHS = (CHAT, COMPLETIONS, MESSAGES, RESPONSES, "/infill")


def body_for(path, text):
    chat = {"messages": [{"role": "user", "content": text}]}
    bodies = (chat, {"prompt": text, "suffix": "."}, chat, {"input": text}, {"input_prefix": text, "input_suffix": "."})
    return bodies[PATHS.index(path)] | {"max_tokens": 200}


def test_the_same_job_gives_the_same_tokens(agent):
    described, arguments = {"name": "weather", "description": "Looks"}, {"city": "Bergen"}
    question, more = {"role": "user", "content": "Rain?"}, {"role": "user", "content": "Go on freely."}
    function = {"name": "weather", "arguments": json.dumps(arguments)}
    bodies = {
        CHAT: {
            "tools": [{"type": "function", "function": described | {"parameters": WEATHER}}],
            "messages": [
                *({"role": "system", "content": "Be kind."}, question),
                {
                    "role": "assistant",
                    "reasoning_content": "Hm.",
                    "content": "Wait.",
                    "tool_calls": [{"id": "1", "function": function}],
                },
                *({"role": "tool", "tool_call_id": "1", "content": "Wet."}, more),
            ],
        },
        MESSAGES: {
            "tools": [described | {"input_schema": WEATHER}],
            "system": "Be kind.",
            "messages": [
                question,
                {
                    "role": "assistant",
                    "content": [
                        {"type": "thinking", "thinking": "Hm."},
                        {"type": "text", "text": "Wait."},
                        {"type": "tool_use", "id": "1", "name": "weather", "input": arguments},
                    ],
                },
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "Wet."}]},
                more,
            ],
        },
        RESPONSES: {
            "tools": [{"type": "function", **described, "parameters": WEATHER}],
            "instructions": "Be kind.",
            "input": [
                question,
                {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
                {"role": "assistant", "content": "Wait."},
                {"type": "function_call", "call_id": "1", **function},
                *({"type": "function_call_output", "call_id": "1", "output": "Wet."}, more),
            ],
        },
    }
    options = {"seed": 1, "max_tokens": 30, "ignore_eos": True, "return_token_ids": True}
    before = agent.metric("vllm:generation_tokens_total")
    answers = [agent.fetch(path, body | options)[1] for path, body in bodies.items()]
    answers[0] |= answers[0]["choices"][0]
    first, *others = [(one["prompt_token_ids"], one["token_ids"]) for one in answers]
    assert (others, len(set(first[1])) > 10) == ([first, first], True)
    entries = [json.loads(line) for line in agent.record.read_text().splitlines()[-3:]]
    assert [entry.pop("id") for entry in entries] == [one["id"] for one in answers]
    assert entries[0] == entries[1] == entries[2]
    assert agent.metric("vllm:generation_tokens_total") == before + 90


@pytest.mark.parametrize("path", PATHS)
def test_progress_is_told_and_keys_share_no_cache(agent, path):
    def progress(key):
        body = body_for(path, f"{path * 30}{say('a')}") | {"stream": True, "return_progress": True}
        events = events_of(agent.fetch(path, body, Authorization="", **{"x-api-key": key})[1])
        *earlier, last = [event["prompt_progress"] for event in events if "prompt_progress" in event]
        assert all(one["processed"] < last["processed"] for one in earlier)
        assert last["processed"] == last["total"]
        return last["cache"]

    assert max(progress("first"), progress("second")) < 32 < 200 < progress("first")


@pytest.mark.parametrize(
    ("path", "pulse"),
    [(CHAT, ": keep-alive\n\n"), (MESSAGES, "event: ping\n"), (RESPONSES, "event: response.in_progress\n")],
)
def test_a_silent_stream_is_kept_alive(agent, path, pulse):
    hidden = {"include_reasoning": False} if path == CHAT else {"thinking": {"type": "adaptive", "display": "omitted"}}
    text = f"<think>\n{'a' * 70}\n</think>"
    if path == RESPONSES:
        hidden, text = {"tools": [{"type": "custom", "name": "run"}]}, call("run", f'{{"input": "{"a" * 30}"}}')
    assert agent.fetch(path, body_for(path, f"slowly {say(text)}") | hidden | {"stream": True})[1].count(pulse) > 2


@pytest.mark.parametrize("path", [path for path in PATHS if path != MESSAGES])
@pytest.mark.parametrize("length", [5000, 200_000])
def test_a_prompt_that_is_too_long(agent, path, length):
    assert_refused(answer := agent.fetch(path, body_for(path, "x" * length)), 400, "maximum context length is 4096")
    assert answer[1]["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
def test_no_field_of_a_chat_completion_is_ignored(agent, path):
    changes = {"logprobs": True, "top_logprobs": 1, "reasoning_effort": "none", "enable_thinking": False}
    changes |= {"include_reasoning": False, "add_generation_prompt": False, "continue_final_message": True}
    changes |= {"add_special_tokens": True, "documents": [{"text": "a"}]}
    for name, value in changes.items():
        status, answer, _ = agent.fetch(path, body_for(path, "a") | {name: value})
        assert (status, answer["error"]["message"].startswith(f"{name}: this option is not supported")) == (400, True)
    idle = {"logprobs": False, "top_logprobs": 0, "include_reasoning": True, "reasoning_effort": None}
    assert agent.fetch(path, body_for(path, say("")) | idle)[0] == 200


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES, "/tokenize"])
def test_odd_template_variables_are_no_failure_of_the_server(server, path):
    body = body_for(CHAT if path == "/tokenize" else path, "a") | {"max_tokens": 1}
    for name in ("tools", "documents", "messages", "continue_final_message"):
        for value in (3, "a", [3], [{"function": 3}], {"a": 1}):
            assert server.fetch(path, body | {"chat_template_kwargs": {name: value}})[0] in (200, 400), (name, value)


def test_an_unknown_route_lists_the_known_ones(agent):
    listed = agent.fetch("/v1/embeddings", {})[1]["error"]["message"].partition("one of ")[2].split(", ")
    assert {*PATHS, f"{RESPONSES}/{{id}}", *agent.fetch("/openapi.json")[1]["paths"]} <= set(listed)


@pytest.mark.parametrize(
    ("path", "kind", "place"),
    [(CHAT, "server_error", None), (MESSAGES, "overloaded_error", None), (RESPONSES, "server_error", 2)],
)
def test_the_front_keeps_keys_to_itself_and_reports_a_lost_replica(path, kind, place):
    relayed, sent, unread = [], [], [{"type": "http.request", "body": b"{}"}]

    async def answer(scope, *_):
        relayed.extend(scope["headers"])
        yield [{"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]}]
        yield [{"type": "http.response.body", "body": b"data: {}\n\n" * 2, "more_body": True}]
        raise LostReplicaError

    async def receive():
        return unread.pop() if unread else await asyncio.Future()

    async def send(message):
        sent.append(message.get("body", b""))

    blueprint, settings = (
        SimpleNamespace(capacity=1, tenants=1, count=1),
        ServerSettings(model_names=["a"], api_keys=["key"]),
    )
    scope = dict.fromkeys(("http_version", "scheme", "raw_path", "query_string", "server"))
    headers = [(b"authorization", b"Bearer other"), (b"x-api-key", b"key"), (b"accept", b"*/*")]
    scope |= {"type": "http", "method": "POST", "path": path, "headers": headers}
    asyncio.run(Front(SimpleNamespace(answer=answer), blueprint, settings, None).app(scope, receive, send))
    *_, last = events_of(b"".join(sent).decode())
    assert (relayed, last["error"]["type"], last.get("sequence_number")) == (headers[2:], kind, place)


def test_top_p_0_takes_the_likeliest_token(server):
    greedy, narrow = (server.complete("a", seed=1, **one).choices[0].text for one in ({"temperature": 0}, {"top_p": 0}))
    assert greedy == narrow != server.complete("a", seed=1).choices[0].text


def test_parts_of_characters_have_keys_of_their_own(server):
    scores = server.complete("龍龍a", echo=True, max_tokens=0, logprobs=5).choices[0].logprobs
    assert scores.tokens == [r"bytes:\xe9", r"bytes:\xbe", r"bytes:\x8d"] * 2 + ["a"]
    for token, logprob, top in list(zip(scores.tokens, scores.token_logprobs, scores.top_logprobs, strict=True))[1:]:
        assert (top[token], len(top) in (5, 6)) == (logprob, True)
    scores = server.complete("a", logprobs=0, extra_body={"guided_choice": ["龍 b"]}).choices[0].logprobs
    assert scores.text_offset == [0, 0, 0, 1, 2, 3]
