"""Runs a part's cases in child processes. After a crash, a CUDA fault or a hang, a new one takes the next case."""

import asyncio
import json
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from gpu_report.report import Report
from gpu_report.results import Result, check

POISONED = 75
"""The exit status of a worker that has reported its case, and cannot use the device any more."""
_SECONDS_FOR_STACKS, _SECONDS_TO_END = 0.2, 5


class Part(NamedTuple):
    module: str
    """Within this package, unless it has a dot. Its `cases()` are run."""
    title: str
    share: float
    """Of the time."""
    patience: float
    """The seconds without a result after which a case is taken to hang."""
    is_parallel: bool = False
    environment: Mapping[str, str] = {}


async def run_part(part: Part, lanes: int, seconds: float, only: str, report: Report) -> None:
    end = time.monotonic() + seconds
    await asyncio.gather(*(_Lane(part, [only, lane, lanes], end, report).run() for lane in range(lanes)))


class _Lane:
    def __init__(self, part: Part, selection: list[object], end: float, report: Report) -> None:
        self._part, self._selection, self._end, self._report = part, selection, end, report
        self._pending: deque[str] = deque(["start"])
        self._done = 0

    async def run(self) -> None:
        while self._pending and time.monotonic() < self._end:
            if fault := await self._run_worker():
                self._report.add(self._pending.popleft(), fault)
                self._done += 1
        for name in self._pending:
            self._report.add(name, Result("skipped", "the part's time had run out", {}))

    async def _run_worker(self) -> Result | None:
        """What became of the case that it did not finish."""
        module = self._part.module if "." in self._part.module else f"gpu_report.{self._part.module}"
        command = [sys.executable, "-m", "gpu_report.worker", *map(str, [module, *self._selection, self._done])]
        worker = await asyncio.create_subprocess_exec(
            *command,
            stdout=asyncio.subprocess.PIPE,
            stderr=self._report.log,
            env=os.environ | self._part.environment,
            start_new_session=True,
            limit=1 << 24,
        )
        try:
            while self._pending:
                left = self._end - time.monotonic()
                try:
                    line = await asyncio.wait_for(worker.stdout.readline(), min(left, self._part.patience))
                except TimeoutError:
                    with suppress(ProcessLookupError):
                        worker.send_signal(signal.SIGUSR1)
                    await asyncio.sleep(_SECONDS_FOR_STACKS)
                    if left < self._part.patience:
                        return Result("skipped", "the part's time ran out; the log shows where it was", {})
                    return check(False, f"no result within {self._part.patience:.0f} s; the log shows where it was")
                if not line.endswith(b"\n"):
                    return self._explain(await _status_of(worker))
                self._take(json.loads(line))
            return None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)
            await _status_of(worker)

    def _take(self, message: dict[str, list]) -> None:
        if "cases" in message:
            self._pending = deque(message["cases"])
        elif "result" in message:
            self._report.add(self._pending[0], Result(*message["result"]))
        else:
            self._pending.popleft()
            self._done += 1

    def _explain(self, status: int | None) -> Result | None:
        return None if status == POISONED else check(False, f"its process ended with status {status}; see the log")


async def _status_of(worker: asyncio.subprocess.Process) -> int | None:
    """None for a process that is stuck in the driver."""
    with suppress(TimeoutError):
        await asyncio.wait_for(worker.wait(), _SECONDS_TO_END)
    return worker.returncode
