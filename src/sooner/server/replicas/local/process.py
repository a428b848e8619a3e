"""The front's hold on one child process, from its start to its end."""

import asyncio
import itertools
import logging
import subprocess
import threading
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import suppress
from multiprocessing import Pipe
from queue import SimpleQueue
from typing import Any

import psutil

from sooner.errors import SoonerError
from sooner.parallel.children import describe_end, start_module
from sooner.server.replicas.local.messages import Close, Heartbeat, LogLine, News, Order, Result
from sooner.server.replicas.pool import SILENT_SECONDS, LostReplicaError
from sooner.server.replicas.replica import Blueprint

logger = logging.getLogger("sooner")

FROZEN_SECONDS, FROZEN_SECONDS_AT_CLOSE = 30, 10
"""A replica that has been silent for this long is killed."""
_CHILD_MODULE = "sooner.server.replicas.local.child"
_serials = itertools.count()


class ReplicaProcess:
    """Threads do its reading and writing, so that a frozen child never holds up the event loop."""

    def __init__(self, blueprint: Blueprint, number: int, variables: Mapping[str, str]) -> None:
        self.name = f"{number}.{next(_serials)}"
        """Unlike its number, a replacement does not inherit it."""
        self.has_loaded = False
        self.ending: str | None = None
        """How the process ended, once it has."""
        self.error: SoonerError | None = None
        """Why it could not load, or could not save its draft store."""
        self._is_healthy = self._is_closing = False
        self._silent_seconds = 0
        self._calls: dict[int, Callable[[Any], object]] = {}
        self._outbox: SimpleQueue[object] = SimpleQueue()
        self._outbox.put((blueprint, number))
        self._connection, theirs = Pipe()
        with theirs:
            socket = theirs.fileno()
            self._process = start_module(
                _CHILD_MODULE, [socket], variables, stdin=subprocess.DEVNULL, pass_fds=[socket]
            )
        self._writer = threading.Thread(target=self._write, name=f"sooner-to-replica-{number}", daemon=True)
        self._reader = threading.Thread(target=self._read, name=f"sooner-from-replica-{number}", daemon=True)
        self._writer.start()
        self._reader.start()

    @property
    def is_ready(self) -> bool:
        return self._is_healthy and self._silent_seconds < SILENT_SECONDS

    def send(self, order: Order) -> None:
        self._outbox.put(order)

    async def results(self, call: int, order: Order) -> AsyncGenerator[Any]:
        inbox: asyncio.Queue[Any] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        self._calls[call] = lambda value: loop.call_soon_threadsafe(inbox.put_nowait, value)
        try:
            if self.ending:  # Too late to be told of it.
                raise LostReplicaError(self.ending)
            self.send(order)
            while (value := await inbox.get()) is not None:
                if isinstance(value, LostReplicaError):
                    raise value
                yield value
        finally:
            del self._calls[call]

    def close(self) -> None:
        """It saves its draft store and ends, which `wait` awaits."""
        self._is_closing = True
        if self.has_loaded:
            self.send(Close())
        else:
            self._kill()

    def wait(self) -> None:
        self._reader.join()

    def _write(self) -> None:
        with suppress(OSError):
            while (order := self._outbox.get()) is not None:
                self._connection.send(order)

    def _read(self) -> None:
        is_frozen = False
        with suppress(EOFError, OSError):
            while not is_frozen:
                if self._connection.poll(1):
                    self._silent_seconds = 0
                    self._take(self._connection.recv())
                elif self.has_loaded:  # Counted and not clocked, so that a machine's pause is not held against it.
                    self._silent_seconds += 1
                    is_frozen = self._silent_seconds >= (
                        FROZEN_SECONDS_AT_CLOSE if self._is_closing else FROZEN_SECONDS
                    )
        self._is_healthy = False
        with suppress(subprocess.TimeoutExpired):  # Its socket closes a moment before it ends.
            self._process.wait(0 if is_frozen else SILENT_SECONDS)
        self._kill()
        status = self._process.wait()
        self.ending = f"was silent for {self._silent_seconds} s" if is_frozen else describe_end(status)
        for call in list(self._calls):
            self._deliver(call, LostReplicaError(self.ending))
        self._outbox.put(None)
        self._writer.join()
        self._connection.close()

    def _take(self, news: News) -> None:
        match news:
            case Result(call, value):
                self._deliver(call, value)
            case Heartbeat(is_healthy):
                self._is_healthy, self.has_loaded = is_healthy, True
            case LogLine(level, text):  # The child has applied the levels.
                logger.handle(logger.makeRecord(logger.name, level, "", 0, text, (), None))
            case SoonerError():
                self.error = news

    def _deliver(self, call: int, value: Any) -> None:
        with suppress(KeyError, RuntimeError):  # The caller has left, or its loop has closed.
            self._calls[call](value)

    def _kill(self) -> None:
        """With its ranks and helpers, since a frozen one would not notice its end."""
        family = []
        if self._process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                family = psutil.Process(self._process.pid).children(recursive=True)
        self._process.kill()
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
