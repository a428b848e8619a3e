"""Times work on the device, and measures what the card can do."""

import statistics
import time
from collections.abc import Callable
from functools import cache

import torch

from gpu_report import IS_REHEARSAL, sized
from gpu_report.loading import DEVICE

_ROUNDS, _MOST_CALLS = 3, 50


def seconds_of(job: Callable[[], object], round_seconds: float = 0.08) -> float:
    """The median over rounds of the time for a call, with the calls queued back to back."""

    def run(calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            job()
        wait()
        return (time.perf_counter() - started) / calls

    first = run(1)
    if IS_REHEARSAL:
        return first
    calls = min(max(round(round_seconds / run(1)), 2), _MOST_CALLS)
    return statistics.median(run(calls) for _ in range(_ROUNDS))


def wait() -> None:
    if not IS_REHEARSAL:
        torch.cuda.synchronize()


def seconds_in_graph(job: Callable[[], object]) -> float:
    """There, launching costs it nothing."""
    if IS_REHEARSAL:
        return seconds_of(job)
    job()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        job()
    return seconds_of(graph.replay, round_seconds=0.008)


@cache
def bandwidth() -> float:
    """Bytes per second: the better of a sum, which only reads, and a copy, whose reads and writes count."""
    source, target = torch.rand((2, sized(2**28, 2**10)), device=DEVICE)
    return source.nbytes / min(seconds_of(source.sum), seconds_of(lambda: target.copy_(source)) / 2)
