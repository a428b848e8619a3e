"""What a pass costs, with its last guess accepted, against the machine's read bandwidth and the number of rows.

Bandwidth is the best of several read patterns, on the same threads and kind of memory. Everything is measured once
a round, in random order, and ratios are taken within rounds.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from functools import partial

import harness
import numpy as np

from sooner.backends.base import Segment
from sooner.backends.memory import map_zeros
from sooner.backends.variants import choose_variant
from sooner.cache.pages import PAGE_TOKENS, pages_for
from sooner.cache.paging import StateUse
from sooner.finding.lookup import find_model
from sooner.models.architecture import Architecture
from sooner.models.base import KeptPath
from sooner.models.layout import DecoderLayout
from sooner.system.hardware import physical_cores
from sooner.tree import DraftTree
from sooner.weights.opening import open_checkpoint

READ_PATTERNS = ((1, 0), (1, 2048), (4, 0), (4, 1024))  # (streams per thread, bytes of prefetch)
READ_BYTES = 2**30


def seconds_of(job: Callable[[], object]) -> float:
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=harness.LARGE)
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--rows", type=int, nargs="+", default=[4, 8, 16, 32, 64])
    parser.add_argument("--tree", action="store_true", help="guesses form a binary tree, and not a chain")
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()

    formats = {"weights": arguments.weights, "kv_cache_dtype": arguments.kv_cache_dtype}
    loaded = harness.load_engine(arguments.model, draft="none", **formats)
    folder, model = find_model(arguments.model), loaded.engine.model
    with open_checkpoint(folder) as checkpoint:
        weight_bytes = DecoderLayout(Architecture.from_folder(folder), checkpoint, arguments.weights).step_bytes
    generator, stories = random.Random(0), " ".join(one[0]["content"] for one in harness.stories(60))
    text = sorted(set(loaded.engine.tokenizer.encode(stories)))
    pages = list(range(pages_for(arguments.context + max(arguments.rows))))

    def forward(start: int, rows: int, outputs: int) -> None:
        tokens, text_rows = generator.choices(text, k=rows), 1 if start else rows  # Experts follow the tokens.
        parents = [-1, *(node // 2 if arguments.tree and start else node for node in range(rows - 1))]
        model.forward([Segment(pages, start, tokens, parents, outputs, state=StateUse(0, text_rows))])
        accepted = [node - 1 for node in DraftTree(parents=parents).path(rows - 1)[text_rows:]]
        model.keep([KeptPath(pages, start + text_rows, accepted, state=StateUse(0))])

    forward(0, PAGE_TOKENS, 0)  # Copies of these keys and values cost as much to attend to as any others.
    later = range(PAGE_TOKENS, arguments.context)
    for windowed in {False, bool(model.window)}:
        model._kv.move([slot % PAGE_TOKENS for slot in later], later, windowed=windowed)
    memory = map_zeros(READ_BYTES).view(np.float32)
    memory[:] = 1
    jobs = {pattern: partial(choose_variant().read, memory, *pattern, physical_cores()) for pattern in READ_PATTERNS}
    jobs |= {rows: partial(forward, arguments.context, rows, rows) for rows in (1, *arguments.rows)}
    times = {name: [] for name in jobs}
    for _ in range(arguments.rounds):
        for name in generator.sample(list(jobs), len(jobs)):
            times[name].append(seconds_of(jobs[name]))

    reading = np.array(min((times[pattern] for pattern in READ_PATTERNS), key=statistics.median))
    bandwidth, streamed = READ_BYTES / reading, weight_bytes / np.array(times[1])
    print(harness.describe(loaded))
    print(f"Read bandwidth {np.median(bandwidth) / 1e9:.1f} GB/s; one row streams {np.median(streamed) / 1e9:.1f} GB/s")
    print(f"Share of the bandwidth: {harness.median_with_interval(list(streamed / bandwidth))}")
    print("| Rows | ms | One-row steps [95%] |\n|---|---|---|")
    for rows in (1, *arguments.rows):
        ratios = harness.median_with_interval(list(np.array(times[rows]) / times[1]))
        print(f"| {rows} | {1000 * statistics.median(times[rows]):.1f} | {ratios} |")


if __name__ == "__main__":
    main()
