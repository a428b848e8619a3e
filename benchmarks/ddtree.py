"""Milliseconds to build a DDTree from the ranked tokens of 15 positions."""

import statistics
import timeit
from functools import partial

from sooner.drafters.neural.block_drafter import MAX_SIBLINGS
from sooner.drafters.neural.ddtree import best_paths


def main() -> None:
    ranked = [
        (list(range(MAX_SIBLINGS)), [0.8 * 0.93**depth / (1 + rank) ** 2.5 for rank in range(MAX_SIBLINGS)])
        for depth in range(15)
    ]
    for nodes in (64, 256, 512):
        seconds = timeit.repeat(partial(best_paths, ranked, nodes), number=1, repeat=1000)
        print(f"{nodes} nodes: {1000 * statistics.median(seconds):.3f} ms")


if __name__ == "__main__":
    main()
