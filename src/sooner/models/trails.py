"""Keeps track of the guesses that have passed through recurrent layers, so that accepted ones can be folded in."""

from collections.abc import Sequence

from sooner.backends.base import Segment, StateStore
from sooner.cache.paging import StateUse


class Trails:
    """Each guess leaves its inputs in a row of the store's trail, until the step's paths are kept."""

    def __init__(self, store: StateStore) -> None:
        self._store = store
        self._rows: dict[int, list[int]] = {}
        self._used = 0

    def prepare(self, segment: Segment) -> Segment:
        """Puts its state in place, and gives its new guesses their rows."""
        use = segment.state
        assert use, "a recurrent model's segment names its state"
        if use.source >= 0 or (use.committed and not segment.start):
            self._store.restore(use.slot, use.source if segment.start else None)
        if not (guesses := len(segment.tokens) - use.committed):
            return segment
        earlier = self._rows[use.slot] if len(segment.parents) > len(segment.tokens) else []
        rows = self._rows[use.slot] = [*earlier, *range(self._used, self._used + guesses)]
        self._used += guesses
        self._store.reserve_trail(self._used)
        return segment._replace(state=use._replace(trail=rows))

    def fold(self, paths: Sequence[tuple[StateUse, Sequence[int]]]) -> None:
        """Takes each state with the guesses that became text, and forgets all others."""
        if paths:
            self._store.fold([use._replace(trail=[self._rows[use.slot][at] for at in nodes]) for use, nodes in paths])
        self._rows, self._used = {}, 0
