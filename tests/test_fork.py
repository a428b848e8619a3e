"""A forked child works or gets an error, and its parent goes on."""

import os
import signal
import subprocess
import sys

import pytest

from support.tiny import save_tiny_model

PRELUDE = """
import os, signal, sys, threading
model, folder = sys.argv[1:]

def in_child(work):
    sys.stdout.flush()
    if not (pid := os.fork()):
        signal.alarm(100)
        work()
        sys.exit()  # With every destructor and exit handler, which multiprocessing would skip.
    assert os.waitpid(pid, 0)[1] == 0

def answer(llm):
    from sooner import SamplingParams, StructuredOutputs
    params = SamplingParams(seed=1, max_tokens=12, structured_outputs=StructuredOutputs(regex="[a-z]{12}"))
    return llm.chat([{"role": "user", "content": "Hi"}], params)[0].text

def multiply():
    import torch
    assert (torch.ones(400, 400) @ torch.ones(400, 400)).exp2().isinf().all()
"""


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Wide enough that every stage uses its threads."""
    folder = tmp_path_factory.mktemp("wide")
    save_tiny_model(folder, vocab_size=20_000)
    return folder


@pytest.fixture
def run(wide, tmp_path):
    def run_script(script):
        command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PRELUDE + script, wide, tmp_path]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
            try:
                out, err = process.communicate(timeout=180)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                raise
        assert process.returncode == 0, err
        return out.splitlines(), err

    return run_script


def test_a_child_is_refused_its_parents_engine_and_can_make_its_own(run):
    lines, err = run("""
import torch
from sooner import LLM, SamplingParams, SoonerError
from sooner.drafters import store

store.SAVE_SECONDS = 1000
llm = LLM(model, threads=2, draft=["suffix:update=async", "recycle"], draft_store=folder)
print(answer(llm))
torch.set_num_threads(2)
multiply()
next(stream := llm.stream("Hi", SamplingParams(max_tokens=100, ignore_eos=True)))

def use():
    for call in (lambda: answer(llm), lambda: list(stream)):
        try:
            call()
        except SoonerError as error:
            print(error)
    llm.close()

def make():
    multiply()
    own = LLM(model, threads=2)
    print(answer(own), "2 threads" in own.settings)

in_child(lambda: None)
with llm._stepping:  # As when another thread is within a step.
    in_child(use)
in_child(make)
print(os.listdir(folder), torch.get_num_threads(), len(list(stream)), answer(llm))
""")
    text, *refusals, own, after = lines
    assert len(refusals) == 2
    assert all("forked from; make one here" in refusal for refusal in refusals)
    assert (own, after, err) == (f"{text} True", f"[] 2 99 {text}", "")


def test_a_fork_before_sooner_is_imported(run):
    lines, err = run("""
def make():
    import torch
    from sooner import LLM
    with LLM(model, threads=2, tensor_parallel=ranks) as llm:
        print(len(answer(llm)), "2 threads" in llm.settings, torch.get_num_threads())

ranks = 1
in_child(make)
ranks = 2
import torch
torch.set_num_threads(2)
multiply()
in_child(make)
""")
    assert (lines, err) == (["12 True 2", "12 True 1"], "")


def test_a_child_neither_ends_the_ranks_nor_keeps_them_alive(run):
    lines, err = run("""
import psutil, time
from sooner import LLM

def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True

llm = LLM(model, threads=1, tensor_parallel=2)
print(answer(llm))
in_child(lambda: None)
in_child(llm.close)
print(answer(llm), flush=True)
helpers = psutil.Process().children()
if os.fork():
    os._exit(0)
deadline = time.monotonic() + 60
while not all(map(has_ended, helpers)) and time.monotonic() < deadline:
    time.sleep(0.02)
print(len(helpers) > 0 and all(map(has_ended, helpers)))
""")
    assert (lines, err) == ([lines[0], lines[0], "True"], "")


def test_a_suffix_index_goes_on_in_a_child_whatever_its_threads_were_doing(run):
    _, err = run("""
from sooner.drafters.suffix import SuffixIndex

index, is_done = SuffixIndex(10_000, asynchronous=True), threading.Event()

def feed():
    while not is_done.is_set():
        index.preload([range(5000)])
        index.flush()

def draft():
    index.start("a", [7, 8, 9])
    assert index.draft(["a"]).tokens[0] == 10
    index.close()
    os._exit(0)

index.preload([range(5000)])
(feeder := threading.Thread(target=feed, daemon=True)).start()
for _ in range(10):
    in_child(draft)
is_done.set()
feeder.join()
in_child(lambda: globals().pop("index"))
""")
    assert not err


def test_a_child_shares_the_kv_store_with_its_parent(run):
    lines, err = run("""
from sooner import LLM, SamplingParams

def start():
    return LLM(model, threads=1, draft="none", kv_cache_gb=0.01, kv_store=folder)

def ask(llm, first):
    [reply] = llm.generate(range(first, first + 100), SamplingParams(seed=1, max_tokens=5))
    print(reply.stats.cached_tokens, reply.token_ids)

llm = start()
ask(llm, 0)  # Its pages may still be on their way.
in_child(lambda: (llm.close(), ask(start(), 200)))
ask(llm, 200)
llm.close()
in_child(lambda: ask(start(), 0))
""")
    cached, texts = zip(*(line.split(" ", 1) for line in lines), strict=True)
    assert (cached, texts[:2]) == (("0", "0", "96", "96"), texts[:1:-1])
    assert "KV store" not in err
