"""Reads entries straight into their pages, on several threads."""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from sooner.system import signals


def read_in_order(
    places: range, read: Callable[[int], bool], threads: int, seconds: float = math.inf
) -> tuple[int, bool]:
    """Reads at least one. Returns the first place that was not read, and whether that is because it failed."""
    deadline, unread = time.perf_counter() + seconds, iter(places)
    failed: list[int] = []

    def work() -> None:
        for place in unread:
            if not read(place):
                failed.append(place)
            if failed or time.perf_counter() > deadline:
                return

    # After Ctrl-C the pages go to other texts, so no thread may be left writing to them.
    with signals.postponed(), ThreadPoolExecutor(threads, "sooner-kv-reader") as executor:
        for worker in [executor.submit(work) for _ in places[:threads]]:
            worker.result()
    return min(failed, default=next(unread, places.stop)), bool(failed)
