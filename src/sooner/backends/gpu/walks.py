"""Writes what a batch, or a fold, does with recurrent states: a table of integers that serves every layer."""

import functools
from collections.abc import Sequence

import triton.language as tl

from sooner.backends.base import Segment
from sooner.cache.paging import StateUse
from sooner.tree import ROOT

# The header: two counts, and where three lists begin. The tokens follow it: the batch's rows, then earlier guesses.
WALKS, SAVES, WALKS_AT, VISITS_AT, SAVES_AT, HEADER = map(tl.constexpr, range(6))
# A token comes after token BEFORE, or for -1 after the text in its slot. Text has -1 for its row of the trail.
BEFORE, TOKEN_SLOT, TOKEN_TRAIL, TOKEN_FIELDS = map(tl.constexpr, range(4))
# A convolution puts the inputs up to a token in a slot. A request's own slot comes after its snapshots, which read it.
SAVED_TOKEN, SAVED_SLOT, SAVE_FIELDS = map(tl.constexpr, range(3))
# The delta rule takes a slot's state through a run of visits. One without a row is to a guess of an earlier pass.
SLOT, FIRST, END, WALK_FIELDS = map(tl.constexpr, range(4))
ROW, TRAIL, SNAPSHOT, FLAGS, VISIT_FIELDS = map(tl.constexpr, range(5))
_ADVANCES, _RESTARTS, _STORES = 1, 2, 4
# Whether a visit changes the state, whether it first reads it from the slot again, and whether it leaves it there.
ADVANCES, RESTARTS, STORES = map(tl.constexpr, (_ADVANCES, _RESTARTS, _STORES))

_TOKEN_FIELDS, _VISIT_FIELDS, _SNAPSHOT = TOKEN_FIELDS.value, VISIT_FIELDS.value, SNAPSHOT.value


def describe_walks(segments: Sequence[Segment], slots: int, trail_rows: int) -> list[int]:
    writer = _Writer(sum(len(segment.tokens) for segment in segments))
    for segment in segments:
        if segment.state is None:
            raise ValueError("a recurrent model's segment names its state")
        writer.add_segment(segment.state, segment.parents, len(segment.tokens))
    return writer.table(slots, trail_rows)


def describe_folds(uses: Sequence[StateUse], slots: int, trail_rows: int) -> list[int]:
    writer = _Writer(0)
    for use in uses:
        writer.add_fold(use)
    return writer.table(slots, trail_rows)


class _Writer:
    def __init__(self, row_count: int) -> None:
        self._row_count = row_count
        self._rows: list[int] = []
        self._earlier: list[int] = []
        self._walks: list[int] = []
        self._visits: list[int] = []
        self._saves: list[int] = []
        self._slots: list[int] = []
        self._trail: list[int] = []

    def add_segment(self, use: StateUse, parents: Sequence[int], count: int) -> None:
        """The last `count` of the nodes are the batch's next rows."""
        slot, text, _, _, trail = use
        first_row, old, visits = len(self._rows) // _TOKEN_FIELDS, len(parents) - count, self._visits
        if not 0 <= text <= (0 if old else count) or len(trail) != len(parents) - text:
            raise ValueError("only the first tokens of a first pass can be text, and each guess needs a trail")
        first_visit = len(visits)
        for node in range(text):
            if parents[node] != node - 1:
                raise ValueError("text must be a chain")
            self._rows += (first_row + node - 1 if node else -1, slot, -1)
            visits += (first_row + node, -1, -1, _ADVANCES)
        self._end_text(use, first_row, text)
        if trail:
            shape = tuple([parent - text for parent in parents[text:]])
            if min(shape) < ROOT:
                raise ValueError("guesses must follow all the text")
            first_old, first_new = self._row_count + len(self._earlier) // _TOKEN_FIELDS, first_row + text
            # By guess, and last for the root.
            tokens = [*range(first_old, first_old + old), *range(first_new, first_row + count)]
            tokens.append(first_new - 1 if text else -1)
            for guess, parent in enumerate(shape):
                (self._earlier if guess < old else self._rows).extend((tokens[parent], slot, trail[guess]))
            for guess, flags in tour(shape, old):
                visits += (-1 if guess < old else tokens[guess], trail[guess], -1, flags)
        self._end_walk(use, first_visit)

    def add_fold(self, use: StateUse) -> None:
        first, first_visit = len(self._earlier) // _TOKEN_FIELDS, len(self._visits)
        for node, row in enumerate(use.trail):
            self._earlier += (first + node - 1 if node else -1, use.slot, row)
            self._visits += (-1, row, -1, _ADVANCES)
        self._end_text(use, first, len(use.trail))
        self._end_walk(use, first_visit)

    def table(self, slots: int, trail_rows: int) -> list[int]:
        """A GPU that reads out of bounds takes the process down with it, and programs would race for what is shared."""
        for taken, limit, name in ((self._slots, slots, "state"), (self._trail, trail_rows, "row of the trail")):
            if taken and (min(taken) < 0 or max(taken) >= limit or len(set(taken)) < len(taken)):
                raise ValueError(f"a {name} is outside the store, or is used twice")
        walks_at = HEADER.value + len(self._rows) + len(self._earlier)
        visits_at = walks_at + len(self._walks)
        counts = (len(self._walks) // WALK_FIELDS.value, len(self._saves) // SAVE_FIELDS.value)
        header = (*counts, walks_at, visits_at, visits_at + len(self._visits))
        return [*header, *self._rows, *self._earlier, *self._walks, *self._visits, *self._saves]

    def _end_text(self, use: StateUse, first_token: int, count: int) -> None:
        """The latest `count` visits are to text."""
        for after, slot in use.snapshots:
            place = (after - 1 - count) * _VISIT_FIELDS + _SNAPSHOT
            if not 0 < after <= count or self._visits[place] >= 0:
                raise ValueError("a snapshot is misplaced")
            self._visits[place] = slot
            self._saves += (first_token + after - 1, slot)
            self._slots.append(slot)
        if count:
            self._visits[-1] |= _STORES
            self._saves += (first_token + count - 1, use.slot)

    def _end_walk(self, use: StateUse, first_visit: int) -> None:
        self._walks += (use.slot, first_visit // _VISIT_FIELDS, len(self._visits) // _VISIT_FIELDS)
        self._slots.append(use.slot)
        self._trail += use.trail


@functools.lru_cache(maxsize=256)
def tour(parents: tuple[int, ...], old: int) -> Sequence[tuple[int, int]]:
    """The guesses to visit, each with its flags. The first `old` are of earlier passes, and only lead to the others.

    There is one state, and no copy. A leaf only reads it, so leaves come first. Then one child takes it over, and each
    other starts from the slot again and repeats the path, which is short where trees branch most.
    """
    leaves: list[list[int]] = [[] for _ in range(len(parents) + 1)]  # By guess, and last for the root.
    inner: list[list[int]] = [[] for _ in leaves]
    for guess in reversed(range(len(parents))):
        if leaves[guess] or inner[guess]:
            inner[parents[guess]].append(guess)
        elif guess >= old:
            leaves[parents[guess]].append(guess)
    visits, stack = [], [(ROOT, False)]
    while stack:
        guess, restarts = stack.pop()
        path = [guess] if guess != ROOT else []
        while restarts and parents[path[-1]] != ROOT:
            path.append(parents[path[-1]])
        visits += [(one, _ADVANCES | _RESTARTS * (restarts and one == path[-1])) for one in reversed(path)]
        visits += [(leaf, 0) for leaf in leaves[guess]]
        stack += [(child, child != inner[guess][-1]) for child in inner[guess]]
    return visits
