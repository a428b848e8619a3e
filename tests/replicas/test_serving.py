"""Two replicas on this machine, and two on a Ray cluster: the single server's tests, then routing and recovery."""

import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import psutil
import pytest
from server import test_api, test_front_door, test_operation, test_refusals
from server.test_api import library  # noqa: F401
from server.test_operation import ENDLESS, open_request

from sooner import SamplingParams
from sooner.server.replicas.reader import WINDOW_BYTES
from support.servers import Replicas, is_gone, shared_server_tests, wait_until

RUNNING, ENDED = "vllm:num_requests_running", "vllm:request_success_total"

globals().update(shared_server_tests(test_api, test_refusals, test_front_door, test_operation))


@pytest.fixture(scope="module")
def server(place, tiny, tmp_path_factory):
    with Replicas(tiny, tmp_path_factory.mktemp("log") / "log", *place, "--draft-tokens", 8) as server:
        yield server
        processes = psutil.Process(server.process.pid).children(recursive=True)
    assert server.process.returncode == 128 + signal.SIGINT
    wait_until(lambda: all(map(is_gone, processes)))
    # A cluster rightly reports the replica that a test kills.
    assert not re.search(r"Traceback|\bERROR(?!.* are UNHEALTHY)|error:", server.log.read_text())


def answered_by(server, **options):
    """The reply, and the number of its replica."""
    before = server.by_replica(ENDED)
    reply = server.chat(**options)
    return reply, [now - then for now, then in zip(server.by_replica(ENDED), before, strict=True)].index(1)


def assert_same_text_on_both(server, library, salt):  # noqa: F811
    [expected] = library.chat(test_api.HI, SamplingParams(seed=7, max_tokens=80))
    answers = [answered_by(server, seed=7, max_tokens=80, extra_body={"cache_salt": salt + one}) for one in "ab"]
    assert {number: reply.choices[0].message.content for reply, number in answers} == {
        0: expected.text,
        1: expected.text,
    }


def test_a_seed_gives_the_same_text_on_either_replica(server, library):  # noqa: F811
    assert_same_text_on_both(server, library, "seed")


def test_each_turn_of_a_conversation_finds_its_cache(server):
    options = {"max_tokens": 40, "extra_body": {"structured_outputs": {"regex": "[a-z]{39}"}}}
    conversations = [[{"role": "user", "content": f"{topic} is what this is about."}] for topic in "ABC"]
    homes, lengths = {}, {}
    for turn in range(3):  # With three conversations, mere turn-taking would move each one every time.
        for index, messages in enumerate(conversations):
            reply, number = answered_by(server, messages=messages, **options)
            assert homes.setdefault(index, number) == number
            if turn:
                assert reply.usage.prompt_tokens_details.cached_tokens > lengths[index] - 32
            lengths[index] = reply.usage.total_tokens
            messages += [reply.choices[0].message, {"role": "user", "content": "Go on."}]
    assert set(homes.values()) == {0, 1}


def test_one_prompt_spreads_once_its_replica_is_busy(server):
    with ExitStack() as clients:
        for total, expected in enumerate([[0, 1], [0, 2], [1, 2], [2, 2]], 1):
            clients.enter_context(open_request(server, prompt="One prompt for all"))
            wait_until(lambda total=total: server.metric(RUNNING) == total)
            assert sorted(server.by_replica(RUNNING)) == expected
    server.wait_until_idle()


def test_hanging_up_at_any_moment_frees_the_request(server):
    def visit(index):
        with open_request(server, prompt=str(index), stream=index % 2 == 0):
            time.sleep(index % 10 / 500)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(visit, range(200)))
    assert server.fetch("/health")[0] == 200
    server.wait_until_idle()


def test_an_answer_larger_than_the_window_arrives_whole(server):
    body = {"prompt": "ab c" * 500, "echo": True, "logprobs": 20, "max_tokens": 1, "n": 24}
    for stream in (False, True):
        status, answer, _ = server.fetch("/v1/completions", body | {"stream": stream})
        assert status == 200
        assert len(str(answer)) > 2 * WINDOW_BYTES
        assert answer.endswith("data: [DONE]\n\n") if stream else len(answer["choices"]) == 24


def test_a_killed_replica_fails_only_its_own_requests_and_comes_back(server, library):  # noqa: F811
    counting = {"stream": True, "stream_options": {"continuous_usage_stats": True}}
    written = server.by_replica("vllm:generation_tokens_total")
    with ThreadPoolExecutor(8) as pool, ExitStack() as clients:
        streams = {0: [], 1: []}
        for index in range(4):
            before = server.by_replica(RUNNING)
            stream = clients.enter_context(server.complete(f"Stream {index}", **counting, **ENDLESS))
            next(stream)
            streams[int(server.by_replica(RUNNING)[1] > before[1])].append(stream)
        assert [len(streams[0]), len(streams[1])] == [2, 2]
        whole = pool.submit(server.complete, "Whole", **ENDLESS)
        wait_until(lambda: server.metric(RUNNING) == 5)
        victim = server.by_replica(RUNNING).index(3)

        killed = server.process_of(victim)
        killed.kill()
        killed.wait(60)
        during = [pool.submit(server.complete, f"Meanwhile {index}", max_tokens=1) for index in range(6)]
        assert [one.result().usage.completion_tokens for one in during] == [1] * 6
        assert server.fetch("/health")[0] == 200

        with pytest.raises(openai.InternalServerError, match="replica that held this request has stopped"):
            whole.result()
        for stream in streams[victim]:
            with pytest.raises(openai.APIError, match="replica that held this request has stopped"):
                list(stream)
        # No stream was that long when the other replica died, so these go on after it.
        longest = server.by_replica("vllm:generation_tokens_total")[1 - victim] - written[1 - victim]
        for stream in streams[1 - victim]:
            assert any(chunk.usage.completion_tokens > longest for chunk in stream)

    wait_until(lambda: server.count_starts() == 3, 180)
    wait_until(lambda: server.metric("sooner:replicas") == 2)
    server.wait_until_idle()
    assert_same_text_on_both(server, library, "recovery")
