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
SPARE_PARTIALS = 2048
"""Runs go to programs of their own while there is this much room for their results. Otherwise one folds them."""

# The header: three counts, then where the outputs' rows and the jobs are listed. The rows follow it.
ROWS, OUTPUTS, JOBS, OUTPUTS_AT, JOBS_AT, HEADER = map(tl.constexpr, range(6))
# A row sees positions below IN_ORDER in the slots of those numbers, and later ones in the slots listed at PATH_AT.
TOKEN, POSITION, SLOT, LAST, IN_ORDER, PATH_AT, PAGES_AT, FIRST_PARTIAL, PARTIALS, ROW_FIELDS = map(
    tl.constexpr, range(10)
)
# A job attends from consecutive rows to a range of positions, which they all see in the same slots.
FIRST_ROW, HEIGHT, BEGIN, END, ORDINAL, JOB_FIELDS = map(tl.constexpr, range(6))

_ALL_IN_ORDER = 2**30


class Batch(NamedTuple):
    table: list[int]
    rows: int
    outputs: int
    partials: int


def describe_batch(segments: Sequence[Segment], block_rows: int, vocab_size: int, page_count: int) -> Batch:
    """A job has at most `block_rows` rows. A negative token is one that `DeviceSampler` has yet to reveal."""
    for segment in segments:
        _check(segment, vocab_size, page_count)
    row_count = sum(len(segment.tokens) for segment in segments)
    runs = sum(len(one.tokens) * -(-(one.start + len(one.parents)) // SPLIT) for one in segments)
    writer = _Writer(HEADER.value + row_count * ROW_FIELDS.value, block_rows, runs <= row_count + SPARE_PARTIALS)
    for segment in segments:
        writer.add(segment)
    outputs_at = writer.lists_at + len(writer.lists)
    counts = [row_count, len(writer.outputs), len(writer.jobs) // JOB_FIELDS.value]
    table = [*counts, outputs_at, outputs_at + len(writer.outputs), *writer.rows, *writer.lists]
    return Batch(table + writer.outputs + writer.jobs, row_count, len(writer.outputs), writer.partials)


def _check(segment: Segment, vocab_size: int, page_count: int) -> None:
    """A GPU that reads out of bounds takes the process down with it."""
    pages, start, tokens, parents, outputs = segment[:5]
    if not (0 < len(tokens) <= len(parents) and 0 <= outputs <= len(tokens) and start >= 0):
        raise ValueError("a segment needs tokens, a parent for each, and no more outputs")
    if len(pages) < pages_for(start + len(parents)) or min(pages) < 0 or max(pages) >= page_count:
        raise ValueError("a segment has too few pages, or one outside the cache")
    if max(tokens) >= vocab_size:
        raise ValueError("a token id is outside the vocabulary")
    if not all(-1 <= parent < node for node, parent in enumerate(parents)):
        raise ValueError("a parent does not precede its child")


class _Writer:
    def __init__(self, lists_at: int, block_rows: int, fans_out: bool) -> None:
        self.lists_at = lists_at
        self.rows: list[int] = []
        self.lists: list[int] = []
        self.outputs: list[int] = []
        self.jobs: list[int] = []
        self.partials = 0
        self._row_count = 0
        self._block_rows = block_rows
        self._fans_out = fans_out

    def add(self, segment: Segment) -> None:
        pages, start, tokens, parents, outputs = segment[:5]
        nodes, first = len(parents), len(parents) - len(tokens)
        chained = next((node for node, parent in enumerate(parents) if parent != node - 1), nodes)
        # Siblings hold different keys at one position, so from this run on each takes a job of its own.
        shared_end = start + nodes if chained == nodes else start - start % SPLIT
        shared = _runs(0, shared_end) if self._fans_out else [(0, shared_end)]
        own = _runs(shared_end, start + nodes)
        partials = len(shared) + len(own)

        pages_at = self._list(pages[: pages_for(start + nodes)])
        for node, token in enumerate(tokens, first):
            path, ancestor = [], node
            while ancestor >= chained:
                path.append(start + ancestor)
                ancestor = parents[ancestor]
            page, place = divmod(start + node, PAGE_TOKENS)
            self.rows += (token, start + ancestor + len(path), pages[page] * PAGE_TOKENS + place, start + nodes - 1)
            self.rows += (start + ancestor + 1, self._list(path[::-1])) if path else (_ALL_IN_ORDER, 0)
            self.rows += (pages_at, self.partials, partials)
            self.partials += partials

        begin, end = self._row_count, self._row_count + len(tokens)
        branching = begin + max(chained - first, 0)
        self._add_jobs(begin, end, self._block_rows, shared, 0)
        self._add_jobs(begin, branching, self._block_rows, own, len(shared))
        self._add_jobs(branching, end, 1, own, len(shared))
        self.outputs += range(end - outputs, end)
        self._row_count = end

    def _list(self, values: Sequence[int]) -> int:
        self.lists += values
        return self.lists_at + len(self.lists) - len(values)

    def _add_jobs(self, begin: int, end: int, height: int, runs: Sequence[tuple[int, int]], first_ordinal: int) -> None:
        for ordinal, run in enumerate(runs, first_ordinal):
            for row in range(begin, end, height):
                self.jobs += (row, min(height, end - row), *run, ordinal)


def _runs(begin: int, end: int) -> list[tuple[int, int]]:
    return [(first, min(first + SPLIT, end)) for first in range(begin, end, SPLIT)]
