"""The requests that one caller sent together."""

from collections.abc import Hashable, Sequence

from sooner.sampling.logprobs import ScoreTable


class Call:
    """One HTTP request, or one use of `generate`. Tenants take turns in the engine, and so do a tenant's calls."""

    def __init__(self, tenant: Hashable = None) -> None:
        self.tenant = tenant
        self._scored: tuple[Sequence[int], ScoreTable] | None = None

    def scores_of(self, prompt: Sequence[int], empty: ScoreTable) -> ScoreTable:
        """The table of the request before, if that scores the same prompt alike, and otherwise `empty`."""
        if self._scored is None or (self._scored[0], self._scored[1].width) != (prompt, empty.width):
            self._scored = prompt, empty
        return self._scored[1]


UNNAMED_CALL = Call()
"""Requests that joined no call are served in order, as one."""
