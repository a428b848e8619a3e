"""What only a real process shows: its imports, its signals, its pipes and its terminal."""

import os
import pty
import select
import signal
import subprocess
import sys
from contextlib import contextmanager
from subprocess import PIPE

import pytest

PATIENCE = 120
"""Seconds, only so that a hang fails."""


@contextmanager
def started(*arguments, **options):
    with subprocess.Popen([sys.executable, *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def imported_by(*arguments):
    with started("-X", "importtime", "-m", "sooner", *arguments, stdout=PIPE, stderr=PIPE) as process:
        _, log = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0
    return {line.rpartition(b"|")[2].strip().decode() for line in log.splitlines()}


def test_help_imports_nothing_heavy():
    assert imported_by("run", "--help") & {"typer", "torch", "numpy", "huggingface_hub"} == {"typer"}


def test_a_native_model_does_not_import_transformers(model):
    modules = imported_by("run", model, "Hi", "--threads", 1, "--max-tokens", 4, "--draft", model)
    assert modules & {"torch", "transformers"} == {"torch"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGPIPE], ids=["ctrl-c", "closed pipe"])
def test_a_batch_stops_cleanly(model, tmp_path, number):
    (prompts := tmp_path / "prompts.txt").write_text("Hi\n" * 100_000)
    flags = ("--input", prompts, "--threads", 1, "--max-tokens", 4, "--json", "--quiet", "--draft-store", tmp_path)
    with started("-m", "sooner", "run", model, *flags, stdout=PIPE, stderr=PIPE) as process:
        assert process.stdout.readline().startswith(b'{"line": 1,')
        if number == signal.SIGPIPE:
            process.stdout.close()
        else:
            process.send_signal(number)
        assert process.wait(PATIENCE) == 128 + number
        assert process.stderr.read() == b""
    assert (tmp_path / "suffix.safetensors").exists()


def test_a_chat_on_a_terminal(model):
    keyboard, terminal = pty.openpty()

    def type_and_read(keys):
        os.write(keyboard, keys)
        shown = b""
        while not shown.endswith(b">>> "):
            assert select.select([keyboard], [], [], PATIENCE)[0], shown
            shown += os.read(keyboard, 4096)
        return shown

    flags = ("--threads", 1, "--max-tokens", 6, "--seed", 1, "--raw", "--json", "--no-progress")
    streams = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
    with started("-m", "sooner", "run", model, *flags, **streams, env=os.environ | {"TERM": "xterm"}) as process:
        assert b"Ctrl-D" in type_and_read(b"")
        assert b'"prompt_token_ids": [97, 98]' in type_and_read(b"b\x01a\n")  # Ctrl-A goes to the line's start.
        assert b'"prompt_token_ids": [97, 98]' in type_and_read(b"\x10\n")  # Ctrl-P recalls the line.
        os.write(keyboard, b"\x04")
        assert process.wait(PATIENCE) == 0
    os.close(keyboard)
    os.close(terminal)
