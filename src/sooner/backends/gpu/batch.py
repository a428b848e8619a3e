"""Writes a batch as one table of integers, which is all that the kernels know of it.

They take even the number of rows from it, so a captured pass serves any batch that fits, and padding is not computed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton.language as tl

from sooner.backends.base import Segment
from sooner.cache.pages import PAGE_TOKENS, pages_for

SPLIT = 256
"""Attention sums each run of this many positions apart, and folds the runs from first to last."""
SPARE_PARTIALS = 8192
"""Runs go to programs of their own while there is this much room for their results. Otherwise one folds them."""
_MOST_FANNED_ROWS = 128
"""A longer segment has enough jobs without that."""

# The header: three counts, the most rows of a job, then where the outputs' rows and the jobs are listed.
ROWS, OUTPUTS, JOBS, TALLEST, OUTPUTS_AT, JOBS_AT = map(tl.constexpr, range(6))
STATES_AT, HEADER = map(tl.constexpr, range(6, 8))  # Where the part that walks.py writes begins.
# The rows follow it. LAST is the position at which the segment would end if it were a chain.
TOKEN, POSITION, LAST, IS_LONG, IS_OUTPUT = map(tl.constexpr, range(5))
# A row sees positions below IN_ORDER in the slots of those numbers, and later ones in the slots listed at PATH_AT.
IN_ORDER, PATH_AT, SLOT, WINDOW_SLOT, PAGES_AT, WINDOW_PAGES_AT = map(tl.constexpr, range(5, 11))
# A row has a partial sum for each run, except that its first may stand for several. Runs are numbered across rows.
FIRST_PARTIAL, PARTIALS, FIRST_RUN = map(tl.constexpr, range(11, 14))
ROW_FIELDS = tl.constexpr(14)
# A job attends from consecutive rows to a range of positions, which they all see in the same slots.
FIRST_ROW, HEIGHT, BEGIN, END, ORDINAL, JOB_FIELDS = map(tl.constexpr, range(6))

_ALL_IN_ORDER = 2**30


class Batch(NamedTuple):
    table: list[int]
    rows: int
    outputs: int
    partials: int
    runs: int


def describe_batch(segments: Sequence[Segment], block_rows: int, vocab_size: int, page_counts: Sequence[int]) -> Batch:
    """A job has at most `block_rows` rows. A negative token is one that `DeviceSampler` has yet to reveal.

    `page_counts` are of the pool, and of the one that layers with a window use, if there are any.
    """
    for segment in segments:
        _check(segment, vocab_size, page_counts)
    row_count = sum(len(segment.tokens) for segment in segments)
    writer = _Writer(HEADER.value + row_count * ROW_FIELDS.value, block_rows)
    for segment in segments:
        writer.add(segment)
    outputs_at = writer.lists_at + len(writer.lists)
    counts = [row_count, len(writer.outputs), len(writer.jobs) // JOB_FIELDS.value, writer.tallest]
    jobs_at = outputs_at + len(writer.outputs)
    table = [*counts, outputs_at, jobs_at, jobs_at + len(writer.jobs), *writer.rows, *writer.lists]
    return Batch(table + writer.outputs + writer.jobs, row_count, len(writer.outputs), writer.partials, writer.runs)


def _check(segment: Segment, vocab_size: int, page_counts: Sequence[int]) -> None:
    """A GPU that reads out of bounds takes the process down with it."""
    pages, start, tokens, parents, outputs = segment[:5]
    if not (0 < len(tokens) <= len(parents) and 0 <= outputs <= len(tokens) and start >= 0):
        raise ValueError("a segment needs tokens, a parent for each, and no more outputs")
    for own, count in zip((pages, segment.window_pages or pages), page_counts, strict=False):
        if len(own) < pages_for(start + len(parents)) or min(own) < 0 or max(own) >= count:
            raise ValueError("a segment has too few pages, or one outside the cache")
    if max(tokens) >= vocab_size:
        raise ValueError("a token id is outside the vocabulary")
    if not all(-1 <= parent < node for node, parent in enumerate(parents)):
        raise ValueError("a parent does not precede its child")


class _Writer:
    def __init__(self, lists_at: int, block_rows: int) -> None:
        self.lists_at = lists_at
        self.rows: list[int] = []
        self.lists: list[int] = []
        self.outputs: list[int] = []
        self.jobs: list[int] = []
        self.partials = self.runs = self.tallest = 0
        self._row_count = 0
        self._block_rows = block_rows
        self._spare_partials = SPARE_PARTIALS

    def add(self, segment: Segment) -> None:
        pages, start, tokens, parents, outputs = segment[:5]
        nodes, first = len(parents), len(parents) - len(tokens)
        chained = next((node for node, parent in enumerate(parents) if parent != node - 1), nodes)
        # Siblings hold different keys at one position, so from this run on each takes a job of its own.
        shared_end = start + nodes if chained == nodes else start - start % SPLIT
        shared, own = self._share(shared_end, len(tokens)), _runs(shared_end, start + nodes)
        partials, runs = len(shared) + len(own), -(-(start + nodes) // SPLIT)

        window_pages, used = segment.window_pages or pages, pages_for(start + nodes)
        pages_at = self._list(pages[:used])
        window_pages_at = self._list(window_pages[:used]) if segment.window_pages else pages_at
        last, is_long, first_output = start + nodes - 1, int(segment.is_long), nodes - outputs
        for node, token in enumerate(tokens, first):
            path, ancestor = [], node
            while ancestor >= chained:
                path.append(start + ancestor)
                ancestor = parents[ancestor]
            page, place = divmod(start + node, PAGE_TOKENS)
            self.rows += (token, start + ancestor + len(path), last, is_long, int(node >= first_output))
            self.rows += (start + ancestor + 1, self._list(path[::-1])) if path else (_ALL_IN_ORDER, 0)
            self.rows += (pages[page] * PAGE_TOKENS + place, window_pages[page] * PAGE_TOKENS + place)
            self.rows += (pages_at, window_pages_at, self.partials, partials, self.runs)
            self.partials += partials
            self.runs += runs

        begin, end = self._row_count, self._row_count + len(tokens)
        branching = begin + max(chained - first, 0)
        self._add_jobs(begin, end, self._block_rows, shared, 0)
        self._add_jobs(begin, branching, self._block_rows, own, len(shared))
        self._add_jobs(branching, end, 1, own, len(shared))
        self.outputs += range(end - outputs, end)
        self._row_count, self.tallest = end, max(self.tallest, min(len(tokens), self._block_rows))

    def _share(self, end: int, rows: int) -> list[tuple[int, int]]:
        """The positions before `end` as runs, of which the first are joined as far as room is short."""
        runs = _runs(0, end)
        apart = min(len(runs) - 1, self._spare_partials // rows) if runs and rows <= _MOST_FANNED_ROWS else 0
        self._spare_partials -= apart * rows
        joined = len(runs) - apart
        return [(0, runs[joined - 1][1]), *runs[joined:]] if runs else []

    def _list(self, values: Sequence[int]) -> int:
        self.lists += values
        return self.lists_at + len(self.lists) - len(values)

    def _add_jobs(self, begin: int, end: int, height: int, runs: Sequence[tuple[int, int]], first_ordinal: int) -> None:
        for ordinal, run in enumerate(runs, first_ordinal):
            for row in range(begin, end, height):
                self.jobs += (row, min(height, end - row), *run, ordinal)


def _runs(begin: int, end: int) -> list[tuple[int, int]]:
    return [(first, min(first + SPLIT, end)) for first in range(begin, end, SPLIT)]
