"""Keys, tenants, load, hang-ups and shutdown."""

import json
import os
import signal
import socket

import openai
import pytest

from sooner.cli.main import execute
from support.servers import wait_until

ENDLESS = {"max_tokens": 50_000, "extra_body": {"ignore_eos": True, "speculate": False}}


def open_request(server, **fields):
    """A client that sends, and reads nothing."""
    body = json.dumps({"prompt": "a", "max_tokens": 50_000, "ignore_eos": True, "speculate": False} | fields).encode()
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    client.connect(server.address)
    client.sendall(
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
    )
    return client


def test_keys_guard_all_but_health_and_the_page_and_part_the_tenants(start):
    with start("--draft-tokens", 8, key="key-one", env=os.environ | {"SOONER_API_KEY": "key-one,key-two"}) as server:
        for path in ("/v1/models", "/metrics", "/tokenize", "/openapi.json", "/absent", "/health/"):
            for wrong in ("", "Bearer key", "Basic key-one", "Bearer é"):
                status, body, headers = server.fetch(path, Authorization=wrong)
                assert (status, body["error"]["code"], headers["WWW-Authenticate"]) == (
                    401,
                    "invalid_api_key",
                    "Bearer",
                )
        assert [server.fetch(path, Authorization="")[0] for path in ("/", "/health")] == [200, 200]

        def counts(key):
            body = {"prompt": "A secret that spans two whole pages.", "max_tokens": 60, "seed": 1, "ignore_eos": True}
            reply = server.fetch("/v1/completions", body, Authorization=f"Bearer {key}")[1]
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["metrics"]["speculative_decoding"][
                "num_accepted_draft_tokens"
            ]

        first, again, other = counts("key-one"), counts("key-one"), counts("key-two")
        assert first == other
        assert (first[0], again[0], again[1] > first[1] + 30) == (0, 32, True)
    assert not any(secret in server.log.read_text() for secret in ("secret", "key-one", "key-two"))


def test_cors_is_off_unless_asked_for(server, start):
    origin = {"Origin": "https://app.example"}
    assert server.address[0] == "127.0.0.1"
    assert "Access-Control-Allow-Origin" not in server.fetch("/v1/models", **origin)[2]
    with start("--allowed-origins", '["https://app.example"]', "--api-key", "k", key="k") as open_server:
        asking = origin | {"Access-Control-Request-Method": "POST", "Authorization": ""}
        status, _, headers = open_server.fetch("/v1/completions", method="OPTIONS", **asking)
        assert (status, headers["Access-Control-Allow-Origin"]) == (200, "https://app.example")
        assert "Access-Control-Allow-Origin" not in open_server.fetch("/v1/models", Origin="https://other.example")[2]


@pytest.mark.parametrize("stream", [True, False])
def test_hanging_up_frees_the_request(server, stream):
    aborted = server.metric("vllm:request_success_total", finished_reason="abort")
    with open_request(server, stream=stream, n=2):
        wait_until(lambda: server.metric("vllm:num_requests_running") == 2)
    wait_until(lambda: server.metric("vllm:request_success_total", finished_reason="abort") == aborted + 2)
    server.wait_until_idle()


def test_a_client_that_does_not_read_stalls_nobody_and_keeps_no_place(start):
    with (
        start("--max-batch", 8, "--max-queue", 0) as server,
        open_request(server, stream=True, logprobs=20, max_tokens=2500, n=8),
    ):
        wait_until(lambda: server.metric("vllm:request_success_total", finished_reason="length") == 8)
        assert server.chat(max_tokens=5, extra_body={"ignore_eos": True}).usage.completion_tokens == 5


def test_a_long_prompt_leaves_streams_and_health_running(server):
    with server.chat(stream=True, logprobs=True, **ENDLESS) as stream:
        next(stream)
        prompts = server.metric("vllm:prompt_tokens_total")
        with open_request(server, prompt="x" * 55_000, max_tokens=1):
            wait_until(lambda: server.metric("vllm:num_requests_running") == 2)
            written = server.metric("vllm:generation_tokens_total")
            wait_until(lambda: server.metric("vllm:generation_tokens_total") > written + 20)
            assert (server.fetch("/health")[0], server.metric("vllm:prompt_tokens_total")) == (200, prompts)
    server.wait_until_idle()


def test_a_full_queue_answers_429_until_there_is_room(start):
    with start("--max-num-seqs", 1, "--max-queue", 1) as server:
        with open_request(server, n=2):
            wait_until(lambda: server.metric("vllm:num_requests_waiting") == 1)
            with pytest.raises(openai.RateLimitError) as refusal:
                server.chat()
            assert refusal.value.response.headers["Retry-After"] == "1"
        server.wait_until_idle()
        for _ in range(3):  # Requests that fail give their places back too.
            with pytest.raises(openai.BadRequestError):
                server.chat(n=2, temperature=-1)
        assert len(server.chat(n=2, max_tokens=1).choices) == 2


def test_sigterm_drains_and_saves_and_the_record_can_be_replayed(start_command, tiny, tmp_path, capsys):
    (record := tmp_path / "traffic.jsonl").write_text('{"prompt": "old", "response": "entry"}')
    with start_command("--record", record, "--draft-store", tmp_path / "store") as server:
        text = server.complete("a prompt", seed=1).choices[0].text
        stream = server.chat(stream=True, max_tokens=4000, extra_body={"ignore_eos": True})
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(60) == 0
    assert max(file.stat().st_size for file in (tmp_path / "store").rglob("suffix.safetensors")) > 4 * 4000
    _, completion, chat = map(json.loads, record.read_text().splitlines())
    assert (completion["prompt"], completion["response"], chat["messages"][0]["content"]) == ("a prompt", text, "Hi")
    assert (
        execute(["replay", str(record), "--tokenizer", str(tiny), "--draft", f"suffix:corpus={record}", "--json"]) == 0
    )
    assert json.loads(capsys.readouterr().out)["all"]["tokens_per_step"] > 5


def test_draining_has_an_end(start_command):
    with start_command("--drain-seconds", 0) as server, open_request(server, stream=True):
        wait_until(lambda: server.metric("vllm:num_requests_running") == 1)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
    assert "Traceback" not in server.log.read_text()


@pytest.mark.parametrize("error", ["RuntimeError", "SystemExit"])
def test_health_fails_with_the_engine(start, tmp_path, error):
    (faulty := tmp_path / "faulty.py").write_text(
        "from sooner.verifiers import MatchVerifier\n"
        "class Faulty(MatchVerifier):\n"
        "    def verify(self, claims, logits):\n"
        f"        if claims[0].policy.seed == 13: raise {error}('a secret')\n"
        "        return super().verify(claims, logits)\n"
    )
    with start("--verifier", f"{faulty}:Faulty") as server:
        statuses = [server.fetch("/v1/completions", {"prompt": "a", "seed": 13})[0] for _ in range(3)]
        # The request that ends the engine's thread may learn of either first.
        assert statuses in ([[500] * 3] if error == "RuntimeError" else [[500, 503, 503], [503] * 3])
        assert server.fetch("/health")[0] == 503
        recovered = 200 if error == "RuntimeError" else 503
        assert (server.fetch("/v1/completions", {"prompt": "a"})[0], server.fetch("/health")[0]) == (
            recovered,
            recovered,
        )
    assert error in server.log.read_text()
    assert "secret" not in server.log.read_text()
