"""The program of a local replica: `python -m sooner.server.replicas.local.child SOCKET`. It ends with the front."""

import asyncio
import logging
import os
import signal
import sys
import threading
from collections.abc import Coroutine
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from sooner.errors import SoonerError
from sooner.server.replicas.local.messages import (
    Answer,
    Close,
    Heartbeat,
    LogLine,
    Measure,
    News,
    Note,
    Order,
    Result,
)
from sooner.server.replicas.pool import HEALTH_CHECK_SECONDS
from sooner.server.replicas.reader import Reader
from sooner.server.replicas.replica import Replica, log_to
from sooner.system.signals import STOPPING

_FAILED_CHECKS_TO_END = 3


class _Front(logging.Handler):
    """The way to the front, for log lines too. Any thread may send."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection
        self._sending = threading.Lock()

    def send(self, news: News) -> None:
        with self._sending, suppress(OSError):  # Its end is noticed by reading.
            self._connection.send(news)

    def emit(self, record: logging.LogRecord) -> None:
        self.send(LogLine(record.levelno, record.getMessage()))


class _Child:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._front = _Front(connection)
        self._loop = asyncio.new_event_loop()
        self._is_loaded = False
        self._must_close = asyncio.Event()
        self._readers: dict[int, Reader] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def run(self) -> None:
        blueprint, number = self._connection.recv()
        threading.Thread(target=self._listen, name="sooner-front", daemon=True).start()
        log_to(self._front, blueprint)
        try:
            self._replica = Replica(blueprint, number)
            self._is_loaded = True
            self._loop.run_until_complete(self._serve())
        except SoonerError as error:
            self._front.send(error)

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._loop.call_soon_threadsafe(self._obey, self._connection.recv())
        if not self._is_loaded:
            os._exit(1)
        self._loop.call_soon_threadsafe(self._obey, Close())

    async def _serve(self) -> None:
        self._begin(self._beat())  # It goes on while the draft store is saved, so that the front waits.
        await self._must_close.wait()
        await asyncio.to_thread(self._replica.close)

    async def _beat(self) -> None:
        failed_checks = 0
        while True:
            failed_checks = 0 if self._replica.is_healthy else failed_checks + 1
            if failed_checks >= _FAILED_CHECKS_TO_END:
                self._must_close.set()
            self._front.send(Heartbeat(not failed_checks))
            await asyncio.sleep(HEALTH_CHECK_SECONDS)

    def _obey(self, order: Order) -> None:
        match order:
            case Answer(call):
                self._readers[call] = Reader()
                self._begin(self._answer(order))
            case Note(call, progress) if call in self._readers:
                self._readers[call].note(progress)
            case Measure(call):
                self._front.send(Result(call, self._replica.measure()))
                self._front.send(Result(call, None))
            case Close():
                self._must_close.set()

    async def _answer(self, order: Answer) -> None:
        try:
            async for batch in self._replica.answer(order.scope, order.body, self._readers[order.call]):
                self._front.send(Result(order.call, batch))
        finally:
            del self._readers[order.call]
            self._front.send(Result(order.call, None))

    def _begin(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(self._tasks.discard)


def main() -> None:
    for number in STOPPING:  # A supervisor may signal every process, and the front has requests to finish.
        signal.signal(number, lambda number, frame: None)
    _Child(Connection(int(sys.argv[1]))).run()
    os._exit(0)  # The engine's thread may be stuck.


if __name__ == "__main__":
    main()
