"""Runs the engine on a thread of its own, and wakes the coroutines whose requests have news."""

import asyncio
import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from sooner.drafters.base import Outcome
from sooner.engine.engine import Engine
from sooner.engine.request import Request
from sooner.system.failures import log_failure
from sooner.system.openmp import release_threads

logger = logging.getLogger("sooner")

FAILURES_TO_DIE = 3
"""Steps in a row. One may be a request's doing; several mean that the engine is broken."""
SEND_PAUSE, SEND_PAUSE_PER_STREAM, MAX_SEND_PAUSE = 0.03, 0.005, 0.2
"""Tokens that come faster share a chunk: each chunk takes a core from the kernels, to write and to read."""
_THREAD_NAME = "sooner-engine"


class Observer:
    """Is told, on the engine's thread, what happens. This one does nothing with it."""

    def record_arrival(self, request: Request) -> None: ...

    def record_step(self, outcomes: Sequence[Outcome], seconds: float) -> None: ...

    def record_end(self, request: Request) -> None: ...

    def record_call(self, requests: Sequence[Request]) -> None: ...


class Job:
    """The engine's requests for one caller. Their pieces wait in the requests, so a slow reader holds up nobody."""

    def __init__(
        self, requests: Sequence[Request], *, streams: bool, on_end: Callable[[], None] = lambda: None
    ) -> None:
        self.requests = requests
        self.on_end = on_end
        """Called on the loop once the engine is done with the requests."""
        self.streams = streams
        self.news = asyncio.Event()
        self.loop = asyncio.get_running_loop()
        self.unfinished = list(requests)
        self.has_sent = False


class EngineRunner:
    def __init__(self, engine: Engine, observer: Observer | None = None) -> None:
        self._engine = engine
        self._observer = observer or Observer()
        self._arrivals: deque[Job] = deque()
        self._jobs: list[Job] = []
        self._has_work = threading.Event()
        self._is_stopping = False
        self._failures = 0
        self._fault: str | None = None
        self._next_send = 0.0
        self._thread = threading.Thread(target=self._serve, name=_THREAD_NAME, daemon=True)
        release_threads()
        self._thread.start()

    @property
    def is_healthy(self) -> bool:
        return self._thread.is_alive() and self._failures < FAILURES_TO_DIE and not self._notice_fault()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive() and not self._is_stopping

    def is_busy(self) -> bool:
        return bool(self._jobs)

    def submit(self, job: Job) -> None:
        self._arrivals.append(job)
        self._has_work.set()

    def cancel(self, job: Job) -> None:
        for request in job.requests:
            if request.reply is None:
                self._engine.abort(request)

    def stop(self) -> None:
        self._is_stopping = True
        self._has_work.set()
        self._thread.join()

    def _notice_fault(self) -> str | None:
        if not self._fault and (fault := self._engine.model.fault):
            self._fault = fault
            logger.error("%s", fault)
        return self._fault

    def _serve(self) -> None:
        try:
            while not self._is_stopping:
                self._has_work.clear()
                if self._arrivals or self._jobs:
                    self._step()
                elif not self._is_stopping:
                    self._has_work.wait()
        except BaseException as error:
            log_failure("the engine's thread", error)
        finally:
            self._is_stopping = True
            jobs = [*self._jobs, *self._arrivals]
            for request in (request for job in jobs for request in job.requests if request.reply is None):
                request.finish("error", error="the engine has stopped; send the request again later")
            _wake(jobs)

    def _step(self) -> None:
        while self._arrivals:
            self._jobs.append(job := self._arrivals.popleft())
            for request in job.requests:
                self._engine.add(request)
                self._observer.record_arrival(request)
        started = time.perf_counter()
        try:
            outcomes = self._engine.step()
        except Exception as error:  # The engine has failed its requests, and is ready for others.
            if not self._notice_fault():
                log_failure("a step", error)
            self._failures += 1
        else:
            self._failures *= not outcomes
            self._observer.record_step(outcomes, time.perf_counter() - started)
        self._deliver()

    def _deliver(self) -> None:
        now, ready = time.perf_counter(), []
        if is_due := now >= self._next_send:
            pause = SEND_PAUSE + SEND_PAUSE_PER_STREAM * len(self._engine.scheduler.running)
            self._next_send = now + min(pause, MAX_SEND_PAUSE)
        for job in self._jobs:
            ended = [request for request in job.unfinished if request.reply is not None]
            for request in ended:
                job.unfinished.remove(request)
                self._observer.record_end(request)
            if not job.unfinished:
                self._observer.record_call(job.requests)
            if ended or (job.streams and (is_due or not job.has_sent) and any(one.pieces for one in job.unfinished)):
                job.has_sent = True
                ready.append(job)
        self._jobs = [job for job in self._jobs if job.unfinished]
        _wake(ready)


def is_engine_thread() -> bool:
    return threading.current_thread().name == _THREAD_NAME


def _wake(jobs: Sequence[Job]) -> None:
    def set_all(loop: asyncio.AbstractEventLoop) -> None:
        for job in jobs:
            if job.loop is loop:
                job.news.set()
                if not job.unfinished:
                    job.on_end()

    for loop in {job.loop for job in jobs}:
        with contextlib.suppress(RuntimeError):  # The loop has closed, and nobody waits any more.
            loop.call_soon_threadsafe(set_all, loop)
