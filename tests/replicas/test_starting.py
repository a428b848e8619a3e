"""Tests that each start a server with replicas, on this machine and on a Ray cluster."""

import shutil

import openai
import pytest
from server.test_api import test_calls_in_llamas_style  # noqa: F401
from server.test_operation import (  # noqa: F401
    open_request,
    test_keys_guard_all_but_health_and_the_page_and_part_the_tenants,
    test_sigterm_drains_and_saves_and_the_record_can_be_replayed,
)
from server.test_stopping import test_requests_left_at_the_end_of_a_drain_get_errors  # noqa: F401

from support.servers import Replicas, failure_to_start, wait_until


@pytest.fixture
def start(place, tiny, tmp_path):
    return lambda *flags, **options: Replicas(tiny, tmp_path / "log", *place, *flags, **options)


@pytest.fixture
def start_command(start):
    return start


def test_limits_origins_and_a_broken_engine(start, tmp_path):
    (faulty := tmp_path / "faulty.py").write_text(
        "from sooner.verifiers import MatchVerifier\n"
        "class Faulty(MatchVerifier):\n"
        "    def verify(self, claims, logits):\n"
        "        if claims[0].policy.seed == 13: raise SystemExit('a secret')\n"
        "        return super().verify(claims, logits)\n"
    )
    flags = ("--max-batch", 1, "--max-queue", 0, "--allowed-origins", "https://app.example", "--seed", 1)
    with start(*flags, "--verifier", f"{faulty}:Faulty") as server:
        unseeded = [server.complete("a", extra_body={"cache_salt": salt}).choices[0].text for salt in "ab"]
        assert server.by_replica("vllm:request_success_total") == [1, 1]
        assert unseeded[0] != unseeded[1]

        with open_request(server), open_request(server):
            wait_until(lambda: server.by_replica("vllm:num_requests_running") == [1, 1])
            with pytest.raises(openai.RateLimitError) as refusal:
                server.chat()
            assert refusal.value.response.headers["Retry-After"] == "1"
            status, _, headers = server.fetch("/health", Origin="https://app.example")
            assert (status, headers.get_all("Access-Control-Allow-Origin")) == (200, ["https://app.example"])
        server.wait_until_idle()

        assert server.fetch("/v1/completions", {"prompt": "a", "seed": 13})[0] in (500, 503)
        wait_until(lambda: server.count_starts() == 3, 180)
        wait_until(lambda: server.metric("sooner:replicas") == 2)
        assert [server.fetch("/v1/completions", {"prompt": prompt})[0] for prompt in "bc"] == [200, 200]
    assert "SystemExit" in server.log.read_text()
    assert "secret" not in server.log.read_text()


def test_a_model_that_cannot_load_is_explained(place, tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    (model / "config.json").write_text("{")
    assert failure_to_start(model, *place).startswith(f"error: {model / 'config.json'} is not valid JSON")
