"""A benchmark's pass through a server."""

import secrets
import threading
import time
from collections import deque
from collections.abc import Sequence
from queue import SimpleQueue

from sooner.bench.client import Client
from sooner.bench.configurations import Configuration
from sooner.bench.runs import Run
from sooner.bench.workload import Task


class ServerRun(Run):
    """A turn is one conversation or, where several are in flight, all of them."""

    def __init__(self, client: Client, tasks: Sequence[Task], configuration: Configuration) -> None:
        super().__init__()
        self.settings = f"{client.model} at {client.url}"
        self._client = client
        self._waiting = list(tasks)
        self._turn_size = 1 if configuration.concurrency == 1 else len(tasks)
        self._concurrency = configuration.concurrency
        self._is_closed = False
        self._extra: dict[str, object] = {"speculate": False} if configuration.is_plain else {}
        if client.takes_salts:
            self._extra["cache_salt"] = secrets.token_hex(16)

    @property
    def progress(self) -> float | None:
        return len(self.samples) if self._waiting else None

    def advance(self) -> None:
        tasks, self._waiting = self._waiting[: self._turn_size], self._waiting[self._turn_size :]
        unsent = deque(tasks)
        outcomes: SimpleQueue[Exception | None] = SimpleQueue()
        workers = min(self._concurrency, len(tasks))
        started = time.perf_counter()
        for _ in range(workers):
            # Python would wait at exit for a pool's threads, and so for the server.
            threading.Thread(target=self._work, args=(unsent, outcomes), daemon=True).start()
        for _ in range(workers):
            if error := outcomes.get():
                raise error
        self.seconds += time.perf_counter() - started

    def close(self) -> None:
        self._is_closed = True

    def _work(self, unsent: deque[Task], outcomes: SimpleQueue[Exception | None]) -> None:
        try:
            while task := _take(unsent):
                self._converse(task)
        except Exception as error:
            outcomes.put(error)
        else:
            outcomes.put(None)

    def _converse(self, task: Task | None) -> None:
        while task and not self._is_closed:
            sample, text = self._client.ask(task, self._extra)
            self.samples.append(sample)
            task = task.after(text)


def _take(tasks: deque[Task]) -> Task | None:
    try:
        return tasks.popleft()
    except IndexError:
        return None
