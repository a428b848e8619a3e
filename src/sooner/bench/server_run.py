"""A benchmark's pass through a server."""

import secrets
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from sooner.bench.arms import Arm
from sooner.bench.client import Client
from sooner.bench.runs import Run
from sooner.bench.workload import Task


class ServerRun(Run):
    """A turn is one conversation or, where several are in flight, all of them."""

    def __init__(self, client: Client, tasks: Sequence[Task], arm: Arm) -> None:
        super().__init__()
        self.settings = f"{client.model} at {client.url}"
        self._client = client
        self._waiting = list(tasks)
        self._turn_size = 1 if arm.concurrency == 1 else len(tasks)
        self._pool = ThreadPoolExecutor(arm.concurrency)
        self._extra: dict[str, object] = {"speculate": False} if arm.is_plain else {}
        if client.takes_salts:
            self._extra["cache_salt"] = secrets.token_hex(16)

    @property
    def progress(self) -> float | None:
        return len(self.samples) if self._waiting else None

    def advance(self) -> None:
        tasks, self._waiting = self._waiting[: self._turn_size], self._waiting[self._turn_size :]
        started = time.perf_counter()
        list(self._pool.map(self._converse, tasks))
        self.seconds += time.perf_counter() - started

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _converse(self, task: Task | None) -> None:
        while task:
            sample, text = self._client.ask(task, self._extra)
            self.samples.append(sample)
            task = task.after(text)
