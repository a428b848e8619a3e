"""Bad requests get OpenAI's error shape, with the cause."""

import http.client
import json

import pydantic
import pytest

from sooner.chat.protocol import ChatRequest, CompletionRequest

HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
CHAT = "/v1/chat/completions"
DOUBLING = "".join(f"A{level + 1}: A{level} A{level}\n" for level in range(16))


def nested(depth):
    schema = {"type": "null"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


def chained(length):
    links = {str(link): {"$ref": f"#/$defs/{link + 1}"} for link in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


def assert_refused(answer, status, phrase):
    assert (answer[0], list(answer[1]["error"])) == (status, ["message", "type", "param", "code"])
    assert phrase in answer[1]["error"]["message"]


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "usr", "content": "Hi"}]}, "did you mean 'user'"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            "messages.0.content.0: the type 'image_url' is not supported",
        ),
        (
            {"messages": [{"role": "user", "content": "x" * 70_000}]},
            "tokens > 59999 maximum, since the maximum context length is 60000",
        ),
        ({"messages": [{"role": "user", "content": "x" * 3_000_000}]}, "characters"),
        ({"temperature": -1}, "temperature must be"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"seed": 2**70}, "seed must be"),
        ({"n": 129}, "n: "),
        ({"stop": ["a"] * 65}, "stop: List should have at most 64 items"),
        ({"stop": "a" * 2000}, "stop: String should have at most 1024 characters"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logit_bias": {"100000": 1}}, "token id 100000"),
        ({"use_beam_search": True}, "use_beam_search is not supported"),
        ({"best_of": 2}, "best_of is not supported; use n"),
        ({"moderation": {"model": "any"}}, "moderation is not supported"),
        ({"bad_words": ["a"]}, "bad_words"),
        ({"chat_template": "{{ 1 }}"}, "--chat-template"),
        ({"temprature": 0}, "did you mean 'temperature'"),
        ({"tool_choice": "required"}, "not among the tools"),
        ({"response_format": {"type": "json_schema"}}, "has no schema"),
        ({"response_format": {"type": "json_object"}, "guided_regex": "a"}, "exclude each other"),
        ({"structured_outputs": {"regex": "("}}, "cannot be used"),
        ({"structured_outputs": {"json": nested(200)}}, "nested more than 128"),
        ({"structured_outputs": {"json": json.dumps(nested(200))}}, "nested more than 128"),
        ({"structured_outputs": {"regex": "a" * 300_000}}, "more than 262,144"),
        ({"guided_json": chained(7000)}, "too deep or too costly"),
        ({"guided_grammar": f"start: <|im_start|> <[258]> A16\nA0: /a?/\n{DOUBLING}"}, "too deep or too costly"),
        ({"guided_regex": "((a{1000}){1000}){1000}"}, "too deep or too costly"),
        ({"logit_bias": {"1": "x"}}, "logit_bias"),
        ({"messages": [{"role": "user", "content": [{"text": ""}] * 100_000}]}, "100,000 objects"),
        ({"note": dict.fromkeys(range(300_000))}, "300,000 keys"),
        ({"guided_choice": ["a"], "logit_bias": {"97": float("-inf")}}, "leave no token"),
    ],
)
def test_bad_chat_requests(server, change, phrase):
    assert_refused(server.fetch(CHAT, HI | change), 400, phrase)


def test_what_changes_nothing_is_accepted(server):
    harmless = {"user": "me", "best_of": 1, "use_beam_search": False, "stop": None, "tools": None, "my_note": "[" * 999}
    assert server.fetch(CHAT, HI | harmless | {"seed": -1, "response_format": {"type": "text"}})[0] == 200
    assert server.fetch(CHAT, HI | {"structured_outputs": {"json": nested(20)}})[0] == 200


@pytest.mark.parametrize(
    ("path", "body", "status", "phrase"),
    [
        (CHAT, b"{", 400, "not valid JSON"),
        (CHAT, b"[]", 400, "must be a JSON object"),
        (CHAT, b"\xff\xfe\x00", 400, "body"),
        (CHAT, json.dumps(HI).encode("utf-16"), 400, "not UTF-8"),
        (CHAT, b"[" * 1_000_000, 400, "nested"),
        (CHAT, HI | {"model": "gpt-4"}, 404, "no model 'gpt-4'"),
        (CHAT, None, 405, "use POST"),
        ("/v1/embeddings", {}, 404, "no such route"),
        ("/v1/completions", {"prompt": []}, 400, "empty"),
        ("/v1/completions", {"prompt": [10**30]}, 400, "token id"),
        ("/v1/completions", {"prompt": ["a"] * 100, "n": 2}, 400, "at most 128"),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, 400, "suffix"),
        ("/tokenize", {}, 400, "prompt or messages"),
        ("/tokenize", {"messages": [1]}, 400, "messages.0"),
        ("/detokenize", {"tokens": [-1]}, 400, "ids from 0"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_other_bad_requests(server, path, body, status, phrase):
    assert_refused(server.fetch(path, body), status, phrase)


@pytest.mark.parametrize(("kind", "field"), [(CompletionRequest, "prompt"), (ChatRequest, "documents")])
def test_a_long_list_of_mistakes_is_not_checked_to_its_end(kind, field):
    with pytest.raises(pydantic.ValidationError) as refusal:
        kind.model_validate(HI | {field: [0.5] * 1000})
    assert refusal.value.error_count() < 10


def test_past_arguments_of_any_depth_are_taken(server):
    for depth in range(960, 1000):
        call = {"function": {"name": "f", "arguments": "[" * depth + "]" * depth}}
        assert server.fetch("/tokenize", {"messages": [{"role": "assistant", "tool_calls": [call]}]})[0] == 200


@pytest.mark.parametrize("is_declared", [True, False])
def test_a_large_body_is_refused_before_it_has_all_come(server, is_declared):
    connection = http.client.HTTPConnection(*server.address, timeout=60)
    connection.putrequest("POST", CHAT)
    connection.putheader(*(("Content-Length", 2**40) if is_declared else ("Transfer-Encoding", "chunked")))
    connection.endheaders(b"" if is_declared else b"%x\r\n%b\r\n" % (2**24 + 1, b" " * (2**24 + 1)))
    response = connection.getresponse()
    assert_refused((response.status, json.load(response)), 413, "16 MiB")


def test_a_failure_within_a_stream_is_its_last_event(server):
    body = HI | {"stream": True, "guided_choice": ["ab"], "logit_bias": {"98": float("-inf")}}
    *_, error, done, _ = server.fetch(CHAT, body)[1].split("\n\n")
    assert ("leave no token" in json.loads(error.removeprefix("data: "))["error"]["message"], done) == (
        True,
        "data: [DONE]",
    )
