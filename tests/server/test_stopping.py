"""The end of a drain, and SIGTERM when a rank is frozen."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
from server.test_operation import open_request
from server.test_refusals import assert_refused

from support.servers import is_gone, last_error, wait_until

ENDLESS = {"prompt": "a", "max_tokens": 50_000, "ignore_eos": True, "speculate": False}


@contextmanager
def requests_cut_short(server, others=0):
    """A whole request and a stream, under way until the block ends the server."""
    with ThreadPoolExecutor(2) as pool:
        whole, stream = (
            pool.submit(server.fetch, "/v1/completions", ENDLESS | {"stream": one}) for one in (False, True)
        )
        try:
            wait_until(lambda: server.metric("vllm:num_requests_running") == 2 + others)
            yield
        finally:
            server.process.kill()
    assert_refused(whole.result(), 503, "stopping")
    assert last_error(stream.result()[1]) == whole.result()[1]["error"]


def freeze_ranks(server):
    """Returns all of the server's processes."""
    processes = psutil.Process(server.process.pid).children(recursive=True)
    ranks = [one for one in processes if "sooner.parallel.child_rank" in one.cmdline()]
    assert ranks
    for rank in ranks:
        rank.suspend()
    return processes


def test_requests_left_at_the_end_of_a_drain_get_errors(start_command):
    with start_command("--drain-seconds", 1) as server, open_request(server, stream=True, logprobs=20) as deaf:
        deaf.recv(1)
        wait_until(lambda: server.metric("vllm:num_requests_running") == 1)
        with requests_cut_short(server, others=1):
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(60) == 0
    assert "503 Service Unavailable, code shutting_down" in server.log.read_text()
    assert "Traceback" not in server.log.read_text()


def test_sigterm_ends_a_server_whose_rank_is_frozen_and_saves_its_store(start_command, tmp_path):
    with start_command("--tensor-parallel", 2, "--drain-seconds", 1, "--draft-store", tmp_path / "store") as server:
        server.complete("a", max_tokens=200, extra_body={"ignore_eos": True})
        with requests_cut_short(server):
            processes = freeze_ranks(server)
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(60) == 0  # The ranks' own patience is two minutes.
    wait_until(lambda: all(map(is_gone, processes)))
    assert (tmp_path / "store/suffix.safetensors").stat().st_size > 4 * 200
