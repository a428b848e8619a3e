"""The ranks that the leader starts on its own machine. None outlives it."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from sooner.parallel import torchrun
from sooner.system import forks

LOST_ANOTHER = 75
"""The exit status of a rank that ends only because another has."""


class Children:
    def __init__(self, module: str, port: int, size: int) -> None:
        """Runs `python -m module PORT RANK` for every rank but the first."""
        self.cause: str | None = None
        """How the first of them failed, if one has."""
        self.on_failure: Callable[[], None] = lambda: None
        self._has_failed = threading.Event()
        self._processes: list[subprocess.Popen[bytes]] = []
        for rank in range(1, size):
            process = start_module(module, [port, rank], {}, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
            self._processes.append(process)
            assert process.stdin
            forks.in_child(process.stdin, forks.let_go)  # Or a fork would keep a killed leader's ranks alive.
            threading.Thread(target=self._watch, args=(rank, process), name=f"sooner-rank-{rank}", daemon=True).start()

    def await_cause(self, seconds: float) -> str | None:
        """A connection breaks a moment before its process is seen to end."""
        self._has_failed.wait(seconds)
        return self.cause

    def end(self) -> None:
        """They hold nothing that needs saving."""
        self.cause = self.cause or "the ranks were stopped"
        for process in list(self._processes):
            process.kill()
        for process in list(self._processes):
            process.wait()
            assert process.stdin
            process.stdin.close()

    def _watch(self, rank: int, process: "subprocess.Popen[bytes]") -> None:
        status = process.wait()
        if self.cause is None and status not in (0, LOST_ANOTHER):
            self.cause = f"rank {rank} {describe_end(status)}"
            self._has_failed.set()
            self.end()
            self.on_failure()


def start_module(
    module: str, arguments: Sequence[int], variables: Mapping[str, str], **streams: Any
) -> "subprocess.Popen[bytes]":
    """In a session of its own, it misses the terminal's Ctrl-C, after which its parent may go on."""
    environment = {name: value for name, value in os.environ.items() if name not in torchrun.VARIABLES}
    environment |= {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), **variables}
    command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, start_new_session=True, **streams)


def end_with_leader() -> None:
    """For a child. Its input closes however the leader ends, even if no step is under way."""

    def wait() -> None:
        os.read(0, 1)
        os._exit(LOST_ANOTHER)

    threading.Thread(target=wait, daemon=True).start()


def describe_end(status: int) -> str:
    if status >= 0:
        return f"failed with status {status}" if status else "has ended"
    name = f"signal {-status}"
    with suppress(ValueError):
        name = signal.Signals(-status).name
    return f"was killed by {name}" + ", perhaps for lack of memory" * (-status == signal.SIGKILL)
