"""How far a client has read, so that a large answer waits in its replica, unwritten, and not in the front's memory."""

import asyncio

WINDOW_BYTES = 4 * 2**20
"""How far a replica may write ahead of a client."""
REPORT_BYTES = WINDOW_BYTES // 4
"""The front reports each time that it has sent this much more."""

Progress = int | None
"""The bytes that a client has read in all, or None once it has left."""


class Reader:
    """A client, as its replica knows it."""

    def __init__(self) -> None:
        self.has_left = asyncio.Event()
        self._written = self._read = 0
        self._news = asyncio.Event()

    def note(self, progress: Progress) -> None:
        if progress is None:
            self.has_left.set()
        else:
            self._read = max(self._read, progress)
        self._news.set()

    async def make_room(self, size: int) -> None:
        while self._written - self._read > WINDOW_BYTES and not self.has_left.is_set():
            self._news.clear()
            await self._news.wait()
        self._written += size
