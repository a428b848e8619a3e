"""`sooner bench --url`, against Sooner and against a stand-in for other servers."""

import json
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from sooner.cli.main import execute


@pytest.fixture
def bench(tmp_path, capsys):
    workload = tmp_path / "prompts.txt"
    workload.write_text("".join(f"{word} {word} {word}\n" for word in ("one", "two", "three", "four")))

    def invoke(*flags):
        status = execute(["bench", "any name", str(workload), "--json", "--max-tokens", "30", *map(str, flags)])
        out, err = capsys.readouterr()
        return json.loads(out)["arms"] if status == 0 else err

    return invoke


@pytest.fixture
def peer():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(json.dumps({"data": [{"id": "theirs"}]}))

        def do_POST(self):
            stand_in.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            stand_in.asked.set()
            if stand_in.stall:
                stand_in.stall.wait()
                return
            self.answer("".join(f"data: {json.dumps(event)}\n\n" for event in stand_in.events) + "data: [DONE]\n\n")

        def answer(self, text):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as stand_in:
        stand_in.url, stand_in.bodies = f"http://127.0.0.1:{stand_in.server_port}/v1/", []
        stand_in.events = [{"choices": [{"delta": {"content": "Hi"}}]}, {"usage": {"completion_tokens": 7}}]
        stand_in.asked, stand_in.stall = threading.Event(), None
        threading.Thread(target=stand_in.serve_forever, args=(0.01,), daemon=True).start()
        yield stand_in
        stand_in.shutdown()


@pytest.mark.parametrize("flags", [[], ["--raw", "--concurrency", 4]])
def test_a_sooner_server_is_compared_with_its_own_plain_decoding(bench, server, flags):
    plain, drafted = bench("--url", server.url, "--ignore-eos", *flags)
    assert (plain["output_tokens"], plain["drafted_tokens"], plain["tokens_per_step"]) == (120, 0, 1)
    assert (drafted["output_tokens"], drafted["different_texts"], drafted["baseline"]) == (120, 0, plain["name"])
    assert drafted["accepted_tokens"] > 0
    assert drafted["cached_tokens"] == 0


def test_another_server_never_sees_a_prompt_twice_or_a_field_it_may_not_know(bench, peer):
    [configuration] = bench("--url", peer.url)
    assert (
        configuration["requests"],
        configuration["output_tokens"],
        configuration["drafted_tokens"],
        configuration["speedup"],
    ) == (2, 14, None, None)
    assert len({body["messages"][0]["content"] for body in peer.bodies}) == len(peer.bodies) == 4
    assert set(peer.bodies[0]) == {"model", "messages", "temperature", "seed", "max_tokens", "stream", "stream_options"}
    assert "different prompts are needed" in bench("--url", peer.url, "--repeats", 5)


def test_the_first_server_is_the_baseline(bench, peer, server):
    peer.events[-1]["timings"] = {"draft_n": 9, "draft_n_accepted": 4}
    theirs, _, ours = bench("--url", peer.url, "--url", server.url)
    assert (theirs["tokens_per_step"], ours["baseline"], ours["different_texts"]) == (3, theirs["name"], 4)


@pytest.mark.parametrize(
    ("events", "cause"),
    [([], "no token counts"), ([{"error": {"message": "out of memory"}}], "out of memory"), ([5], "does not speak")],
)
def test_a_failing_server_is_named(bench, peer, events, cause):
    peer.events = events
    assert cause in bench("--url", peer.url)


def test_keys_and_addresses(bench, start):
    assert "must be an address" in bench("--url", "file:///etc")
    with start("--api-key", "secret", key="secret") as server:
        assert "--api-key" in bench("--url", server.url)
        assert len(bench("--url", server.url, "--api-key", "secret", "--repeats", 1)) == 2
    assert "cannot reach" in bench("--url", server.url)


def test_ctrl_c_does_not_wait_for_the_server(peer, tmp_path):
    (workload := tmp_path / "one.txt").write_text("one\n")
    peer.stall = threading.Event()
    program = "import signal, sooner.cli.main as cli; signal.signal(signal.SIGINT, signal.SIG_DFL); cli.main()"
    command = [sys.executable, "-c", program, "bench", "any", workload, "--url", peer.url, "--repeats", "1"]
    with subprocess.Popen(command) as process:
        try:
            assert peer.asked.wait(60)
            process.send_signal(signal.SIGINT)
            assert process.wait(20) == 130
        finally:
            peer.stall.set()


def test_answers_of_no_tokens(bench, peer, server, tmp_path):
    peer.events = [{"usage": {"completion_tokens": 0}, "timings": {"draft_n": 0}}]
    *_, theirs = bench("--url", server.url, "--url", peer.url, "--plot", tmp_path / "speed.svg")
    assert (theirs["tokens_per_second"], theirs["tokens_per_step"]) == (0, None)
