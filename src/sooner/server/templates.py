"""Runs chat templates in processes of their own: nothing can stop one that loops, or fills memory, in a thread."""

import json
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sooner.text import sandbox

MOST_WORKERS = 4


class TemplateWorkers:
    """Threads may share them. Each ends when its input closes, and so with the server."""

    def __init__(self) -> None:
        self._turns = threading.Semaphore(MOST_WORKERS)
        self._lock = threading.Lock()
        self._idle = [_start()]

    def render(self, source: str, variables: Mapping[str, Any]) -> str:
        question = json.dumps([source, variables]).encode() + b"\n"
        with self._turns:
            worker = self._take()
            if not (answer := _ask(worker, question)).endswith(b"\n"):
                _end(worker)
                raise sandbox.TemplateFaultError(
                    f"did not finish in {sandbox.SECONDS} s; send fewer messages, or correct the template"
                )
            with self._lock:
                self._idle.append(worker)
        text, fault = json.loads(answer)
        if fault:
            raise sandbox.TemplateFaultError(fault)
        return str(text)

    def close(self) -> None:
        with self._lock:
            while self._idle:
                _end(self._idle.pop())

    def _take(self) -> subprocess.Popen[bytes]:
        with self._lock:
            while self._idle:
                if (worker := self._idle.pop()).poll() is None:
                    return worker
                _end(worker)
        return _start()


def _start() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", sandbox.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # A traceback could quote users' text.
        start_new_session=True,  # A Ctrl-C lets requests finish.
    )


def _ask(worker: subprocess.Popen[bytes], question: bytes) -> bytes:
    assert worker.stdin
    assert worker.stdout
    with suppress(BrokenPipeError):
        worker.stdin.write(question)
        worker.stdin.flush()
    return worker.stdout.readline()


def _end(worker: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), worker:
        worker.kill()
