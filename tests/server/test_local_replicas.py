"""Replicas on this machine: their ports, their memory and their end. tests/replicas has their routing and recovery."""

import json
import signal

import psutil
from server.test_refusals import assert_refused
from server.test_stopping import freeze_ranks, requests_cut_short

from sooner.cli.main import execute
from sooner.system import hardware
from sooner.weights.room import WORKING_BYTES
from support.servers import Replicas, is_gone, wait_until


def test_only_loopback_is_opened_and_sigterm_ends_what_is_frozen(tiny, tmp_path):
    flags = ("--tensor-parallel", 2, "--drain-seconds", 1, "--draft-store", tmp_path / "store")
    with Replicas(tiny, tmp_path / "log", *flags) as server:
        for prompt in "ab":
            server.complete(prompt, max_tokens=200, extra_body={"ignore_eos": True})
        assert server.by_replica("vllm:request_success_total") == [1, 1]
        front = psutil.Process(server.process.pid)
        sockets = [one for process in (front, *front.children(recursive=True)) for one in process.net_connections()]
        assert psutil.CONN_LISTEN in {one.status for one in sockets}
        assert {one.laddr.ip.removeprefix("::ffff:") for one in sockets} == {"127.0.0.1"}
        for path in ("/metrics", "/health", "/"):
            assert_refused(server.fetch(path, Host="other.example"), 403, "--allowed-hosts")

        with requests_cut_short(server):
            processes = freeze_ranks(server)
            server.process_of(1).suspend()
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(60) == 0
    wait_until(lambda: all(map(is_gone, processes)))
    assert (tmp_path / "store/suffix.safetensors").stat().st_size > 4 * 200
    assert "replica 1 was silent" in server.log.read_text()


def test_replicas_save_and_end_when_the_front_is_killed(tiny, tmp_path):
    with Replicas(tiny, tmp_path / "log", "--draft-store", tmp_path / "store") as server:
        server.complete("a", max_tokens=200, extra_body={"ignore_eos": True})
        processes = psutil.Process(server.process.pid).children(recursive=True)
        assert [one for process in processes for one in process.net_connections()] == []
        server.process.kill()
    wait_until(lambda: all(map(is_gone, processes)))
    assert (tmp_path / "store/suffix.safetensors").stat().st_size > 4 * 200


def test_every_api_passes_the_front_and_a_stored_response_outlives_its_replica(tiny, tmp_path):
    record = tmp_path / "record"
    with Replicas(tiny, tmp_path / "log", "--api-key", "secret", "--record", record, key="secret") as server:
        body = {"messages": [{"role": "user", "content": "Hi " * 40}], "max_tokens": 2, "ignore_eos": True}
        for nonce in "ab":
            body["system"] = f"x-anthropic-billing-header: cch={nonce};\nBe brief."
            status, message, _ = server.fetch("/v1/messages", body, Authorization="", **{"x-api-key": "secret"})
        assert (status, message["usage"]["cache_read_input_tokens"] > 100) == (200, True)
        assert server.fetch("/v1/messages", body, Authorization="")[1]["type"] == "error"

        options = {"max_output_tokens": 2, "extra_body": {"ignore_eos": True}}
        before = server.by_replica("vllm:request_success_total")
        first = server.client.responses.create(input="Remember Bergen.", **options)
        holder = int(server.by_replica("vllm:request_success_total")[0] == before[0])
        server.process_of(holder).kill()
        wait_until(lambda: "another takes its place" in server.log.read_text())
        second = server.client.responses.create(input="Where?", previous_response_id=first.id, **options)
        assert server.client.responses.retrieve(second.id) == second
        asked = json.loads(record.read_text().splitlines()[3])["messages"]
        assert [one["content"] for one in asked] == ["Remember Bergen.", first.output_text, "Where?"]


def test_weights_that_fit_one_by_one_but_not_together_are_refused(tiny, monkeypatch, capsys):
    weights = (tiny / "model.safetensors").stat().st_size
    monkeypatch.setattr(hardware, "available_memory", lambda: 2 * WORKING_BYTES + weights)
    assert execute(["serve", str(tiny), "--port=0", "--replicas=2", "--device=cpu"]) == 1
    refusal = capsys.readouterr().err.splitlines()[-1]
    assert refusal.startswith("error: 2 replicas of")
    assert "lower --replicas" in refusal
