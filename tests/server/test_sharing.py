"""No key or request takes the server from the others: the queue, the limits on logprobs, and large responses."""

import asyncio
import http.client
import json
import tracemalloc
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from sooner import SamplingParams
from sooner.sampling.logprobs import ScoreTable
from sooner.server.bodies import PART_BYTES, Column, Pacer, fragments
from sooner.server.errors import ApiError
from sooner.server.room import Room
from sooner.server.scores import echo_offsets
from sooner.server.settings import MAX_KEY_LOGPROBS, MAX_REQUEST_LOGPROBS
from support.servers import wait_until

ENDLESS = {"prompt": "a", "max_tokens": 50_000, "ignore_eos": True, "speculate": False}


def sent(server, body, key="unused"):
    """A connection whose response is not read."""
    connection = http.client.HTTPConnection(*server.address)
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    connection.request("POST", "/v1/completions", json.dumps(body), headers)
    return closing(connection)


def test_a_key_that_fills_its_queue_keeps_out_no_other(start):
    flags = ("--max-batch", 4, "--max-queue", 8, "--api-key", "one", "--api-key", "two")
    with start(*flags, key="one") as server, ExitStack() as open_requests:

        def status(key, n):
            return server.fetch("/v1/completions", {"prompt": "a", "n": n}, Authorization=f"Bearer {key}")[0]

        open_requests.enter_context(sent(server, ENDLESS | {"n": 10}, "one"))
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == 6)
        assert [status("one", 2), status("one", 1)] == [429, 200]  # The last place is for a lone reply.
        for _ in range(2):
            open_requests.enter_context(sent(server, ENDLESS, "one"))
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == 8)
        assert [status("one", 1), status("two", 11)] == [429, 200]


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": "ab c" * 2000, "echo": True, "logprobs": 20, "max_tokens": 1, "n": 128},
        {"prompt": [f"{number} " * 800 for number in range(128)], "prompt_logprobs": 20},
        {"prompt": "a", "logprobs": 20, "max_tokens": 2000, "n": 128, "stream": True},
    ],
    ids=["echo", "prompts", "generated"],
)
def test_too_many_logprobs_are_refused_before_any_step(server, body):
    server.wait_until_idle()
    steps = server.metric("sooner:step_seconds_count")
    status, answer, _ = server.fetch("/v1/completions", body)
    assert (status, answer["error"]["code"]) == (400, "too_many_logprobs")
    assert f"{MAX_REQUEST_LOGPROBS:,}" in answer["error"]["message"]
    assert server.metric("sooner:step_seconds_count") == steps


def asking(count, prompt, max_tokens, **counts):
    tables = dict.fromkeys(("logprobs", "prompt_logprobs")) | {name: ScoreTable(k, bytes) for name, k in counts.items()}
    fields = {"params": SamplingParams(max_tokens=max_tokens), "context": SimpleNamespace(prompt_length=prompt)}
    return [SimpleNamespace(max_length=prompt + (max_tokens or 2**17), reply=None, **fields, **tables)] * count


def test_lm_evals_requests_fit_and_an_open_ended_one_ends_at_the_limit():
    room = Room(64, 1024)
    room.enter(128).hold_logprobs(asking(128, 8192, 1, logprobs=1, prompt_logprobs=1))
    room.enter(32).hold_logprobs(asking(32, 8192, 1, logprobs=10, prompt_logprobs=10))
    room.enter(128).hold_logprobs(requests := asking(128, 10, None, logprobs=20))
    assert requests[0].max_length == 10 + MAX_REQUEST_LOGPROBS // (128 * 21)


def test_unread_responses_count_against_their_keys_logprobs():
    room, largest = Room(64, 1024), asking(1, 10, MAX_REQUEST_LOGPROBS, logprobs=0)
    visits = [room.enter(1) for _ in range(MAX_KEY_LOGPROBS // MAX_REQUEST_LOGPROBS)]
    for visit in visits:
        visit.hold_logprobs(largest)
        visit.leave_queue()
    with pytest.raises(ApiError, match="unread") as refusal:
        room.enter(1).hold_logprobs(largest)
    assert refusal.value.status == 429
    room.enter(1).hold_logprobs(asking(1, 10, 10))
    visits[0].end()
    room.enter(1).hold_logprobs(largest)


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_response_is_whole_and_its_choices_share_the_prompt(server, stream):
    body = {"prompt": "ab c" * 100, "echo": True, "logprobs": 20, "max_tokens": 1, "seed": 1}
    _, alone, _ = server.fetch("/v1/completions", body)
    read = server.metric("vllm:prompt_tokens_total") - server.metric("vllm:prefix_cache_hits_total")
    _, answer, headers = server.fetch("/v1/completions", body | {"n": 4, "stream": stream})
    events = [json.loads(line[6:]) for line in answer.split("\n\n")[:-2]] if stream else [answer]
    choices = [choice for event in events for choice in event["choices"]]
    assert (len(choices), choices[0], headers["Transfer-Encoding"]) == (4, alone["choices"][0], "chunked")
    assert all(one["logprobs"]["top_logprobs"][:400] == choices[0]["logprobs"]["top_logprobs"][:400] for one in choices)
    assert server.metric("vllm:prompt_tokens_total") - server.metric("vllm:prefix_cache_hits_total") < read + 500
    assert "Content-Length" in server.fetch("/v1/completions", {"prompt": "a"})[2]


def test_a_large_body_is_never_whole_in_memory_and_lets_the_loop_run():
    async def write():
        size, turns = 0, []
        body = {"rows": iter([{"cells": Column("x" * 100 for _ in range(30_000))}])}
        async for part, _ in Pacer(lambda: False).parts(fragments(body)):
            asyncio.get_running_loop().call_soon(turns.append, size)
            size += len(part)
        return size, len(turns)

    tracemalloc.start()
    try:
        size, turns = asyncio.run(write())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (size, peak < 8 * PART_BYTES, turns > 40) == (len('{"rows":[{"cells":[]}]}') + 30_000 * 103 - 1, True, True)


def test_offsets_count_characters_of_the_text(server):
    [choice] = server.complete("é€ a", echo=True, logprobs=0, max_tokens=0).choices
    assert choice.logprobs.text_offset == [0, 0, 1, 1, 1, 2, 3]
    options = {"logprobs": 0, "max_tokens": 200, "seed": 1, "extra_body": {"ignore_eos": True}}
    [choice] = server.complete("é€ a", echo=True, **options).choices
    scores = choice.logprobs
    letters = [pair for pair in zip(scores.tokens, scores.text_offset, strict=True) if pair[0].isalnum()]
    assert len(letters) > 10
    assert all(choice.text.startswith(*pair) for pair in letters)
    chunks = server.complete("é€ a", echo=True, stream=True, **options)
    assert [offset for chunk in chunks for offset in chunk.choices[0].logprobs.text_offset] == scores.text_offset


def test_offsets_skip_what_the_tokenizer_added():
    spellings = [b"<s>", b" Hi", b" you", b"</s>", b"!"]
    tokenizer = SimpleNamespace(token_bytes=spellings.__getitem__, is_special={0, 3}.__contains__)
    assert list(echo_offsets(tokenizer, range(5), "Hi you</s>!")) == [0, 0, 2, 6, 10]


def test_prompt_tokens_count_from_the_first_token_and_the_longest_answer_once(server):
    server.wait_until_idle()
    names = ["prompt_tokens_total", *(f"request_max_num_generation_tokens_{part}" for part in ("count", "sum"))]
    prompts, count, total = (server.metric(f"vllm:{name}") for name in names)
    answer = server.complete("abc", n=3, max_tokens=40, seed=2, stop=list("abcdefghijkl"), logprobs=0)
    longest = max(len(choice.logprobs.tokens) for choice in answer.choices)
    assert [server.metric(f"vllm:{name}") for name in names] == [prompts + 9, count + 1, total + longest]
    with sent(server, ENDLESS):
        wait_until(lambda: server.metric("vllm:prompt_tokens_total") == prompts + 10)
        assert server.metric("vllm:num_requests_running") == 1
    server.wait_until_idle()
