"""Milliseconds to draw one token from a row of 150,000 logits, on one thread."""

import statistics
import timeit
from functools import partial

import numpy as np

from sooner.backends.variants import choose_variant
from sooner.sampling.sampler import Draw, Sampler

VOCABULARY = 150_000
DRAWS = {
    "Greedy": Draw(0),
    "Temperature": Draw(0, 1.0, key=1),
    "Top-p 0.95": Draw(0, 1.0, top_p=0.95, key=1),
    "Top-k 50, top-p 0.95": Draw(0, 1.0, top_k=50, top_p=0.95, key=1),
}


def main() -> None:
    generator, sampler = np.random.default_rng(0), Sampler()
    rows = {
        "Zipf, like a model's": -1.5 * np.log(generator.permutation(VOCABULARY) + 1),
        "Normal, spread 3": 3 * generator.standard_normal(VOCABULARY),
        "Normal, spread 1 (nearly flat)": generator.standard_normal(VOCABULARY),
    }
    print(f"{choose_variant().name}\n| Logits | {' | '.join(DRAWS)} |\n|---{'|---' * len(DRAWS)}|")
    for name, row in rows.items():
        jobs = [partial(sampler.draw, row.astype(np.float32)[None], [draw]) for draw in DRAWS.values()]
        times = [1000 * statistics.median(timeit.repeat(job, number=1, repeat=200)) for job in jobs]
        print(f"| {name} | {' | '.join(f'{time:.2f}' for time in times)} |")


if __name__ == "__main__":
    main()
