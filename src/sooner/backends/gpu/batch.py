"""Writes a batch as one table of integers, which is all that the kernels know of it.

They take even the number of rows from it, so a captured pass serves any batch that fits, and padding is not computed.
"""

import functools
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import triton.language as tl
from numpy.typing import NDArray

from sooner.backends.base import Segment
from sooner.cache.pages import PAGE_TOKENS, pages_for

SPLIT = 256
"""Attention sums each run of this many positions apart, and folds the runs from first to last."""
SPARE_PARTIALS = 8192
"""Runs go to programs of their own while there is this much room for their results. Otherwise one folds them."""
MOST_FANNED_ROWS = 128
"""A longer segment has enough jobs without that."""

# The header: three counts, the most rows of a job, then where the outputs' rows and the jobs are listed.
ROWS, OUTPUTS, JOBS, TALLEST, OUTPUTS_AT, JOBS_AT = map(tl.constexpr, range(6))
STATES_AT, HEADER = map(tl.constexpr, range(6, 8))  # Where the part that walks.py writes begins.
# The rows follow it. LAST is the position at which the segment would end if it were a chain.
TOKEN, POSITION, LAST, IS_LONG, IS_OUTPUT = map(tl.constexpr, range(5))
# A row sees positions below IN_ORDER in the slots of those numbers, and later ones in the slots listed at PATH_AT.
IN_ORDER, PATH_AT, SLOT, WINDOW_SLOT, PAGES_AT, WINDOW_PAGES_AT = map(tl.constexpr, range(5, 11))
# A row has a partial sum for each run, except that its first may stand for several. Runs are numbered across rows.
FIRST_PARTIAL, PARTIAL_STEP, PARTIALS, FIRST_RUN = map(tl.constexpr, range(11, 15))
ROW_FIELDS = tl.constexpr(15)
# A job attends from consecutive rows to a range of positions, which they all see in the same slots.
# Their partial sums are consecutive too.
FIRST_ROW, HEIGHT, BEGIN, END, PARTIAL, JOB_FIELDS = map(tl.constexpr, range(6))

_ALL_IN_ORDER = 2**30


class Batch(NamedTuple):
    table: NDArray[np.int32]
    rows: int
    outputs: int
    partials: int
    runs: int


def describe_batch(segments: Sequence[Segment], block_rows: int, vocab_size: int, page_counts: Sequence[int]) -> Batch:
    """A job has at most `block_rows` rows. A negative token is one that `DeviceSampler` has yet to reveal.

    `page_counts` are of the pool, and of the one that layers with a window use, if there are any.
    """
    tokens = [token for segment in segments for token in segment.tokens]
    if max(tokens, default=0) >= vocab_size:  # A GPU that reads out of bounds takes the process down with it.
        raise ValueError("a token id is outside the vocabulary")
    writer = _Writer(HEADER.value + len(tokens) * ROW_FIELDS.value, block_rows, page_counts)
    for segment in segments:
        writer.add(segment)
    rows, jobs = writer.rows(tokens), writer.jobs()
    outputs, outputs_at = rows[:, IS_OUTPUT.value].nonzero()[0], writer.lists_at + len(writer.lists)
    jobs_at = outputs_at + len(outputs)
    header = (len(rows), len(outputs), len(jobs), writer.tallest, outputs_at, jobs_at, jobs_at + jobs.size)
    table = np.concatenate((header, rows.ravel(), writer.lists, outputs, jobs.ravel()), dtype=np.int32)
    return Batch(table, len(rows), len(outputs), writer.partials, writer.runs)


class _Writer:
    """The device waits for it, so Python visits only segments and branches. NumPy spreads them over rows and jobs."""

    def __init__(self, lists_at: int, block_rows: int, page_counts: Sequence[int]) -> None:
        self.lists_at = lists_at
        self.lists = array("i")
        self.partials = self.runs = self.tallest = 0
        self._row_count = 0
        self._block_rows, self._page_counts = block_rows, page_counts
        self._spare_partials = SPARE_PARTIALS
        self._listed_pages: dict[bytes, int] = {}
        self._counts: list[int] = []
        self._common: list[int] = []
        """For each segment, a row in the order of its fields. Where its rows differ, what `rows` derives them from."""
        self._branches: list[int] = []
        """For each row that is off its segment's chain: its number, POSITION, IN_ORDER and PATH_AT."""
        self._blocks: list[int] = []
        """For each call of `_add_jobs`, how many it makes, its jobs for each run, and its arguments."""

    def add(self, segment: Segment) -> None:
        pages, start, tokens, parents, outputs, window_pages, is_long, _ = segment
        count, nodes = len(tokens), len(parents)
        if not (0 < count <= nodes and 0 <= outputs <= count and start >= 0):
            raise ValueError("a segment needs tokens, a parent for each, and no more outputs")
        first, stop, begin, end = nodes - count, start + nodes, self._row_count, self._row_count + count
        pages_at = window_pages_at = self._list_pages(pages, stop, self._page_counts[0])
        if len(self._page_counts) > 1:
            window_pages_at = self._list_pages(window_pages or pages, stop, self._page_counts[1])
        chained = self._add_branches(start, parents, first)

        # Siblings hold different keys at one position, so from this run on each takes a job of its own.
        shared_end = stop if chained == nodes else start - start % SPLIT
        shared, runs = -(-shared_end // SPLIT), -(-stop // SPLIT)
        # The first of the shared runs are joined as far as room is short.
        apart = min(shared - 1, self._spare_partials // count) if shared and count <= MOST_FANNED_ROWS else 0
        self._spare_partials -= apart * count
        shared_jobs, own = apart + bool(shared), runs - shared
        sums = (self.partials - begin, count)
        self._add_jobs(shared_jobs, begin, end, self._block_rows, 0, (shared - apart) * SPLIT, shared_end, *sums)
        if own:
            branching = begin + max(chained - first, 0)
            own_runs = (shared_end, shared_end + SPLIT, stop, self.partials + shared_jobs * count - begin, count)
            self._add_jobs(own, begin, branching, self._block_rows, *own_runs)
            self._add_jobs(own, branching, end, 1, *own_runs)

        partials = shared_jobs + own
        self._common += (0, start + first - begin, stop - 1, is_long, stop - outputs, _ALL_IN_ORDER, 0, 0, 0, pages_at)
        self._common += (window_pages_at, *sums, partials, runs)
        self._counts.append(count)
        self.partials, self.runs = self.partials + count * partials, self.runs + count * runs
        self._row_count, self.tallest = end, max(self.tallest, min(count, self._block_rows))

    def rows(self, tokens: Sequence[int]) -> NDArray[np.int64]:
        rows = np.array(self._common, np.int64).reshape(-1, ROW_FIELDS.value).repeat(self._counts, axis=0)
        fields, numbers, lists = rows.T, np.arange(len(rows)), np.frombuffer(self.lists, np.int32)
        slots, runs = fields[POSITION.value] + numbers, fields[FIRST_RUN.value]
        page, place = np.divmod(slots, PAGE_TOKENS)
        fields[TOKEN.value], fields[POSITION.value] = tokens, slots
        fields[IS_OUTPUT.value] = slots >= fields[IS_OUTPUT.value]
        pages = lists[fields[PAGES_AT.value : WINDOW_PAGES_AT.value + 1] + (page - self.lists_at)]
        fields[SLOT.value : WINDOW_SLOT.value + 1] = pages * PAGE_TOKENS + place
        fields[FIRST_PARTIAL.value] += numbers
        fields[FIRST_RUN.value] = runs.cumsum() - runs
        if self._branches:
            branches = np.array(self._branches).reshape(-1, 4)
            rows[branches[:, :1], (POSITION.value, IN_ORDER.value, PATH_AT.value)] = branches[:, 1:]
        return rows

    def jobs(self) -> NDArray[np.int64]:
        """Those of one run are neighbours, and meet in the L2 cache."""
        blocks = np.array(self._blocks, np.int64).reshape(-1, 10)
        counts = blocks[:, 0].copy()
        blocks[:, 0] = counts.cumsum() - counts
        first_job, per_run, begin, end, height, first, first_end, stop, partial, step = blocks.repeat(counts, axis=0).T
        run, place = np.divmod(np.arange(len(first_job)) - first_job, per_run)
        row, run_end = begin + place * height, first_end + run * SPLIT
        positions = (np.where(run, run_end - SPLIT, first), np.minimum(run_end, stop))
        return np.array((row, np.minimum(height, end - row), *positions, partial + row + run * step)).T

    def _add_branches(self, start: int, parents: Sequence[int], first: int) -> int:
        """Gives the number of nodes that form a chain."""
        chained = next((node for node, parent in enumerate(parents) if parent != node - 1), len(parents))
        for node in range(chained, len(parents)):
            if not -1 <= parents[node] < node:
                raise ValueError("a parent does not precede its child")
            if node >= first:
                path, ancestor, row = [], node, self._row_count + node - first
                while ancestor >= chained:
                    path.append(start + ancestor)
                    ancestor = parents[ancestor]
                self._branches += (row, start + ancestor + len(path), start + ancestor + 1, self._end_of_lists)
                self.lists.fromlist(path[::-1])
        return chained

    def _list_pages(self, pages: Sequence[int], tokens: int, page_count: int) -> int:
        packed = _pack(tuple(pages), page_count)
        if packed is None or len(pages) < pages_for(tokens):
            raise ValueError("a segment has too few pages, or one outside the cache")
        if packed not in self._listed_pages:  # An assistant has a segment for each guess.
            self._listed_pages[packed] = self._end_of_lists
            self.lists.frombytes(packed)
        return self._listed_pages[packed]

    def _add_jobs(
        self, runs: int, begin: int, end: int, height: int, first: int, first_end: int, stop: int, *sums: int
    ) -> None:
        """From rows `begin` to `end`, to so many runs of the positions from `first` to `stop`.

        `sums` are where row 0 would put its first run's sum, and the step from one run to the next.
        """
        per_run = -(-(end - begin) // height)
        self._blocks += (runs * per_run, per_run, begin, end, height, first, first_end, stop, *sums)

    @property
    def _end_of_lists(self) -> int:
        return self.lists_at + len(self.lists)


@functools.lru_cache(maxsize=256)
def _pack(pages: tuple[int, ...], page_count: int) -> bytes | None:
    """None if one is outside the cache. A request's pages stay the same for many passes."""
    return array("i", pages).tobytes() if pages and min(pages) >= 0 and max(pages) < page_count else None
