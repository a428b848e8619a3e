"""Writes pages on a thread of its own. They wait in the pool, and are copied only if their room is needed first."""

import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from sooner.cache.disk.entries import Bytes, Entry
from sooner.cache.disk.folder import Folder
from sooner.cache.disk.shelf import Shelf

MOST_COPIED_BYTES = 256 << 20
"""If the disk falls further behind, pages that are reused go unstored."""
MOST_JOBS = 1 << 17
STUCK_SECONDS = 15.0


@dataclass
class Job:
    shelf: Shelf
    page: int
    entry: Entry
    used: int
    replaces: bool
    """Whether a file that is there already may be damaged."""
    copy: Bytes | None = None


class Writer:
    def __init__(self, folder: Folder, shelves: Sequence[Shelf]) -> None:
        self._folder, self._shelves = folder, shelves
        self._room = np.empty(max(shelf.page_bytes for shelf in shelves), np.uint8)
        self._jobs: deque[Job] = deque()
        self._in_pool: dict[tuple[Shelf, int], Job] = {}
        """The jobs whose page still holds their bits."""
        self._copied_bytes = self._done = 0
        self._is_closed = False
        self._changed = threading.Condition()
        for shelf in shelves:
            shelf.pool.before_reuse = partial(self._rescue, shelf)
        self._thread = threading.Thread(target=self._work, name="sooner-kv-store", daemon=True)
        self._thread.start()

    def add(self, jobs: Sequence[Job]) -> None:
        """An entry that is on disk already is only marked as used."""
        with self._changed:
            for job in jobs:
                if earlier := self._in_pool.get((job.shelf, job.page)):
                    earlier.used, earlier.replaces = max(earlier.used, job.used), earlier.replaces or job.replaces
                elif len(self._jobs) < MOST_JOBS and not self._is_closed:
                    self._jobs.append(job)
                    self._in_pool[job.shelf, job.page] = job
            self._changed.notify()

    def close(self) -> None:
        """Waits for all that was added, unless the disk stops answering."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        done = -1
        while done < (done := self._done) and self._thread is not threading.current_thread():
            self._thread.join(STUCK_SECONDS)
        with self._changed:
            self._in_pool.clear()
        for shelf in self._shelves:
            shelf.pool.before_reuse = None

    def _rescue(self, shelf: Shelf, page: int) -> None:
        if (shelf, page) in self._in_pool:
            with self._changed:
                job = self._in_pool.pop((shelf, page), None)
                if job and self._copied_bytes + shelf.page_bytes <= MOST_COPIED_BYTES:
                    job.copy = shelf.copy(page, np.empty(shelf.page_bytes, np.uint8))
                    self._copied_bytes += shelf.page_bytes

    def _work(self) -> None:
        self._folder.tidy()
        while job := self._next():
            is_stored = not job.replaces and self._folder.has(job.entry)
            content = self._claim(job, is_needed=not is_stored)
            if is_stored:
                self._folder.touch(job.entry, job.used)
            elif content is not None:
                self._folder.write(job.entry, content, job.used)
            self._done += 1

    def _next(self) -> Job | None:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._is_closed)
            return self._jobs.popleft() if self._jobs else None

    def _claim(self, job: Job, *, is_needed: bool) -> Bytes | None:
        """Its bits, after which the page may be reused. None if it was, and they are lost."""
        with self._changed:
            if self._in_pool.get((job.shelf, job.page)) is not job:
                self._copied_bytes -= 0 if job.copy is None else len(job.copy)
                return job.copy
            content = job.shelf.copy(job.page, self._room) if is_needed else None
            del self._in_pool[job.shelf, job.page]  # Only now, since `_rescue` looks without the lock.
            return content
