"""What reaches the screen while an answer is printed."""

import asyncio
import io
import itertools
import json
import logging
import multiprocessing
import os
import sys
import threading
import warnings

import pytest

from sooner import AsyncLLM
from sooner.cli.main import execute
from sooner.engine.engine import Engine
from sooner.system.chatter import held_back
from support.scripted import THINKING, THOUGHT, say

ANSWER = "One whole answer."
ASKED = [{"role": "user", "content": say(ANSWER)}]
CHATTER = ("warned", "logged", "written", "printed")


@pytest.fixture
def run(reasoner, script, capfd):
    def invoke(*arguments):
        flags = ["--threads", "1", "--kv-cache-gb", "0.02", "--draft", "none", "--max-tokens", "60"]
        assert execute(["run", str(reasoner), *flags, *map(str, arguments)]) == 0
        return capfd.readouterr()

    return invoke


@pytest.fixture
def chatter(monkeypatch, capfd):
    """Makes another library speak in the fourth step."""

    def begin(*, is_native=False):
        steps, step, logger = itertools.count(), Engine._run, logging.Logger("other")
        logger.addHandler(logging.StreamHandler(sys.stderr))

        def noisy(engine, chunks):
            if next(steps) == 3:
                with warnings.catch_warnings(action="always"):
                    warnings.showwarning = lambda *said: sys.stderr.write(warnings.formatwarning(*said[:4], ""))
                    warnings.warn("warned", stacklevel=1)
                logger.warning("logged")
                sys.stderr.write("written\n")
                print("printed")
                for descriptor in (1, 2) if is_native else ():
                    os.write(descriptor, b"native\n")
            return step(engine, chunks)

        monkeypatch.setattr(Engine, "_run", noisy)

    return begin


def assert_chatter_follows(screen):
    assert screen.startswith(ANSWER + "\n")
    assert all(screen.count(word) == 1 for word in CHATTER)
    assert "write" not in vars(sys.stderr)


def test_a_stream_holds_chatter_back(llm, script, chatter, capfd, monkeypatch):
    monkeypatch.setattr(sys, "stdout", sys.stderr)
    chatter()
    for piece in llm.stream(ASKED):
        print(piece, end="")
    assert_chatter_follows(capfd.readouterr().err)


def test_so_does_an_async_stream(reasoner, script, chatter, capfd, monkeypatch):
    async def main():
        async with AsyncLLM(reasoner, threads=1, kv_cache_gb=0.02, draft="none") as llm:
            async for piece in llm.stream(ASKED):
                print(piece, end="")

    monkeypatch.setattr(sys, "stdout", sys.stderr)
    chatter()
    asyncio.run(main())
    assert_chatter_follows(capfd.readouterr().err)


def test_the_programs_other_threads_are_not_held_back(llm, capfd, monkeypatch):
    def with_other_thread(engine, chunks, step=Engine._run):
        (other := threading.Thread(target=print, args=["mine"])).start()
        other.join()
        return step(engine, chunks)

    monkeypatch.setattr(Engine, "_run", with_other_thread)
    next(stream := llm.stream("a", ignore_eos=True))
    assert capfd.readouterr().out == "mine\n"
    stream.close()


def test_a_proxy_still_leads_each_thread_to_its_own_stream(llm, monkeypatch):
    streams = {"MainThread": io.StringIO(), "other": io.StringIO()}

    class ByThread:
        def __getattr__(self, name):
            return getattr(streams[threading.current_thread().name], name)

    monkeypatch.setattr(sys, "stdout", ByThread())
    next(pieces := llm.stream("a", ignore_eos=True))
    (other := threading.Thread(target=print, args=["theirs"], name="other")).start()
    other.join()
    print("mine")
    pieces.close()
    assert [one.getvalue() for one in streams.values()] == ["mine\n", "theirs\n"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_not_held_back(capfd):
    with held_back(lambda: True):
        (child := multiprocessing.get_context("fork").Process(target=print, args=["child"])).start()
        child.join()
    assert capfd.readouterr().out == "child\n"


def test_the_command_says_chatter_after_the_answer_and_on_stderr(run, chatter):
    chatter(is_native=True)
    out, err = run(say(ANSWER), "--quiet")
    assert (out, err.count("native")) == (ANSWER + "\n", 2)


def test_on_one_screen_too(run, chatter, monkeypatch):
    monkeypatch.setattr(sys, "stdout", sys.stderr)
    chatter(is_native=True)
    assert_chatter_follows(run(say(ANSWER), "--quiet").err)


def test_reasoning_goes_to_stderr_and_can_be_switched_off(run, tmp_path):
    prompt = say(THINKING + ANSWER)
    out, err = run(prompt)
    assert out == ANSWER + "\n"
    assert f"\nthinking: {THOUGHT}\n\n" in err
    assert run(prompt, "--quiet") == (out, "")
    assert "thinking:" not in run(prompt, "--no-thinking").err
    entries = [{"prompt": prompt}, {"prompt": prompt, "enable_thinking": True}]
    (path := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, entries)))
    results = run("--input", path, "--json", "--no-thinking").out.splitlines()
    assert [json.loads(line).get("reasoning") for line in results] == [None, THOUGHT]


def test_a_missing_or_broken_answer_is_told_even_when_quiet(run):
    out, err = run(say(THINKING), "--max-tokens", 6, "--quiet")
    assert (out, "there is no answer" in err) == ("", True)
    out, err = run(say("1234"), "--structured-outputs", '{"type": "integer"}', "--max-tokens", 2, "--quiet")
    assert (out, "the JSON was cut short" in err) == ("12\n", True)


def test_a_chats_history_has_the_answers_without_their_reasoning(run, script, monkeypatch):
    answered, unanswered = say(THINKING + ANSWER), say("<think>" + "so " * 40)
    lines = [answered, unanswered, say("Bye")]

    def read_line():
        if not lines:
            raise EOFError
        return lines.pop(0)

    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr("builtins.input", read_line)
    assert run().out == f"{ANSWER}\nBye\n"
    assert script[2] == f"{script[0]}{ANSWER}<|im_end|>" + script[0].replace(answered, say("Bye"))
