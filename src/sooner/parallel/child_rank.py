"""The program of a rank that the leader has started: `python -m sooner.parallel.child_rank PORT RANK`."""

import os
import sys

from sooner.parallel.children import LOST_ANOTHER, end_with_leader
from sooner.system.imports import without_collecting


def main() -> None:
    end_with_leader()  # Before torch, whose import takes seconds.
    with without_collecting():
        from sooner.parallel import rendezvous
        from sooner.parallel.group import LostRankError
        from sooner.parallel.ranks import follow

    port, rank = map(int, sys.argv[1:])
    try:
        follow(rendezvous.visit_local(port), rank, rank, is_local=True)
    except LostRankError:
        os._exit(LOST_ANOTHER)  # The leader reports it.


if __name__ == "__main__":
    main()
