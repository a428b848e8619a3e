"""Chat and signals, in this process."""

import signal
import sys

import pytest

from sooner.cli.main import execute
from sooner.drafters.store import DraftStore
from sooner.engine.engine import Engine
from sooner.engine.intake import Intake


@pytest.fixture
def chat(model, monkeypatch, capsys):
    """Types the lines, then Ctrl-D. Gives the status, the prompts that reached the engine, and stderr."""

    def invoke(lines, *arguments):
        typed, prompts, prepare = iter(lines), [], Intake.prepare

        def read_line():
            if (line := next(typed, None)) is None:
                raise EOFError
            return line

        def record(engine, tokens, *rest, **options):
            prompts.append(engine.tokenizer.decode(tokens, skip_special_tokens=False))
            return prepare(engine, tokens, *rest, **options)

        monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
        monkeypatch.setattr("builtins.input", read_line)
        monkeypatch.setattr(Intake, "prepare", record)
        flags = ["--threads", "1", "--max-tokens", "8", "--seed", "1", "--draft-tokens", "0", *map(str, arguments)]
        return execute(["run", str(model), *flags]), prompts, capsys.readouterr().err

    return invoke


def signal_before_call(monkeypatch, owner, name, number, call):
    original, calls = getattr(owner, name), iter(range(1, 10**6))

    def patched(*arguments):
        if next(calls) == call:
            signal.raise_signal(number)
        return original(*arguments)

    monkeypatch.setattr(owner, name, patched)


def test_history_is_kept_until_cleared(chat):
    status, (first, second, third), _ = chat(["one", " ", "two", "/clear", "one"], "--system", "Be brief")
    assert status == 0
    assert "Be brief" in first
    assert second.startswith(first)
    assert third == first


def test_an_overflowing_turn_is_dropped_and_the_chat_goes_on(chat):
    status, prompts, err = chat(["one", "x" * 600, "two"])
    assert status == 0
    assert "shorten it (/clear" in err
    assert prompts[2].startswith(prompts[0])
    assert "xxx" not in prompts[2]


def test_ctrl_c_stops_only_the_answer(chat, monkeypatch):
    signal_before_call(monkeypatch, Engine, "_run", signal.SIGINT, call=4)
    status, _, err = chat(["one", "two"])
    assert (status, err.count("stopped"), err.count("8 tokens, ")) == (0, 1, 1)


def test_sigterm_ends_a_chat_and_saves_the_store(chat, monkeypatch, tmp_path):
    signal_before_call(monkeypatch, Engine, "_run", signal.SIGTERM, call=4)
    status, prompts, _ = chat(["one", "two"], "--draft-store", tmp_path)
    assert (status, len(prompts)) == (143, 1)
    assert (tmp_path / "suffix.safetensors").exists()


@pytest.mark.parametrize(("owner", "name", "call"), [(Engine, "_run", 3), (DraftStore, "save", 1)])
def test_ctrl_c_ends_a_run_with_the_store_saved(run, monkeypatch, tmp_path, owner, name, call):
    signal_before_call(monkeypatch, owner, name, signal.SIGINT, call)
    result = run("Hi", "--seed", 1, "--quiet", "--draft-store", tmp_path)
    assert (result.status, result.err) == (130, "")
    assert (tmp_path / "suffix.safetensors").exists()
