"""Starting, refusing, interrupting and losing ranks."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from sooner import SamplingParams
from sooner.errors import ModelError, OptionError, SoonerError
from sooner.parallel import group, ranks, rendezvous
from sooner.weights.safetensors_checkpoint import SafetensorsCheckpoint
from support.architectures import tiny_module
from support.learned import load
from support.servers import Server, wait_until

PARAMS = SamplingParams(seed=1, max_tokens=12, ignore_eos=True)


def ranks_of(process=None):
    children = (process or psutil.Process()).children()
    running = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in running if "sooner.parallel.child_rank" in child.cmdline()]


@pytest.fixture(autouse=True)
def _none_is_left_behind():
    yield
    assert ranks_of() == []


@pytest.mark.parametrize(
    ("size", "message"),
    [(3, "4 attention heads and 2 KV heads, which 3 ranks .* one of 1, 2, 4$"), (8, "8 ranks"), (0, "tensor_parallel")],
)
def test_a_number_that_does_not_fit_is_explained(target, size, message):
    with pytest.raises(OptionError, match=message):
        load(target, tensor_parallel=size)


def test_other_architectures_and_other_numbers_than_torchruns_are_refused(target, monkeypatch):
    with pytest.raises(OptionError, match="needs the native decoder"):
        load(tiny_module("gpt2"), tensor_parallel=2)
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(OptionError, match="torchrun started 4 ranks"):
        load(target, tensor_parallel=2)


def test_failures_at_the_start_name_their_cause(target, monkeypatch):
    with pytest.raises(OptionError, match="kv_cache_gb"):
        load(target, tensor_parallel=2, kv_cache_gb=1e6)
    monkeypatch.setattr(SafetensorsCheckpoint, "fingerprint", lambda self: "another model's")
    with pytest.raises(ModelError, match=r"rank 1: its copy of .* differs"):
        load(target, tensor_parallel=2)
    monkeypatch.setattr(ranks, "_CHILD_MODULE", "sooner.missing")
    with pytest.raises(ModelError, match="rank 1 failed with status 1"):
        load(target, tensor_parallel=2)


def test_a_rank_of_another_release_tells_the_leader(monkeypatch):
    store, releases = rendezvous.open_local(), iter(["1", "2", "2", "1"])
    monkeypatch.setattr(rendezvous, "version", lambda name: next(releases))

    def let_it_try():
        with pytest.raises(ModelError, match="rank 1 has Sooner 2, rank 0 1"):
            rendezvous.accept(store, 1)

    with pytest.raises(ModelError, match="rank 1 has Sooner 2, rank 0 1"):
        rendezvous.offer(store, 2, {}, let_it_try)


def test_patience_is_for_connecting_and_steps_but_not_for_waiting(monkeypatch):
    monkeypatch.setattr(group, "STEP_PATIENCE", group.STEP_PATIENCE / 60)
    store, cpu = rendezvous.open_local(), torch.device("cpu")
    with pytest.raises(group.LostRankError):
        group.Group(rendezvous.open_local(), 0, 2, cpu, is_local=True)

    def follow():
        follower = group.Group(rendezvous.visit_local(store.port), 1, 2, cpu, is_local=True)
        return follower.listen(), follower.collect("b")

    with ThreadPoolExecutor(1) as pool:
        following, leader = pool.submit(follow), group.Group(store, 0, 2, cpu, is_local=True)
        time.sleep(2.5)
        leader.tell("go")
        time.sleep(2.5)
        assert following.done() is False
        assert leader.collect("a") == ["a", "b"]
        assert following.result() == ("go", ["a", "b"])


def test_ranks_listen_on_loopback_and_survive_ctrl_c_within_a_pass(target, monkeypatch):
    plain_sum, signals_left = group.Group.sum, []

    def interrupted_sum(self, rows):
        if signals_left:
            signal.raise_signal(signals_left.pop())
        plain_sum(self, rows)

    monkeypatch.setattr(group.Group, "sum", interrupted_sum)
    with load(target, tensor_parallel=2) as llm:
        sockets = [one for process in (psutil.Process(), *ranks_of()) for one in process.net_connections()]
        assert {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        [expected] = llm.generate("abc", PARAMS)
        signals_left.append(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            llm.generate("abc", PARAMS)
        assert llm.generate("abc", PARAMS)[0].token_ids == expected.token_ids


def test_a_rank_that_dies_fails_every_request_and_takes_the_others_along(target):
    with load(target, tensor_parallel=4) as llm:
        streams = [llm.stream(prompt, PARAMS) for prompt in ("a", "b")]
        for stream in streams:
            next(stream)
        next(one for one in ranks_of() if one.cmdline()[-1] == "2").kill()
        for attempt in (lambda: list(streams[0]), lambda: list(streams[1]), lambda: llm.generate("c", PARAMS)):
            with pytest.raises(SoonerError, match=r"^rank 2 was killed by SIGKILL.*start it again$"):
                attempt()
        assert ranks_of() == []


def test_an_idle_server_reports_a_dead_rank(target, tmp_path):
    with Server(target, tmp_path / "log", "--tensor-parallel", 2) as server:
        ranks_of(psutil.Process(server.process.pid))[0].kill()
        wait_until(lambda: server.fetch("/health")[0] == 503)
        assert server.log.read_text().count("rank 1 was killed by SIGKILL") == 1


def test_a_rank_that_hangs_is_given_up(target, monkeypatch):
    with load(target, tensor_parallel=2) as llm:
        monkeypatch.setattr(group, "STEP_PATIENCE", group.STEP_PATIENCE / 120)
        ranks_of()[0].suspend()
        with pytest.raises(ModelError, match="does not answer"):
            llm.generate("a", PARAMS)
        assert ranks_of() == []


def test_ranks_end_when_the_leader_is_killed(target):
    command = [sys.executable, "-m", "sooner", "run", str(target), "--tensor-parallel=2", "--threads=1", "--raw"]
    command += ["--kv-cache-gb=0.01", "--max-tokens=2", "--json", "-q", "-n", "100", "abc"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"PYTHONUNBUFFERED": "1"}) as leader:
        assert len(json.loads(leader.stdout.readline())["token_ids"]) > 0
        leader.send_signal(signal.SIGSTOP)
        [child] = ranks_of(psutil.Process(leader.pid))
        leader.kill()
    assert wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
