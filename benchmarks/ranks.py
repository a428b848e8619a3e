"""Tensor parallelism on one machine: each rank's peak memory, and the speed of two ranks against one."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import harness
import psutil

from sooner import LLM, SamplingParams
from sooner.bench.comparison import EngineComparison
from sooner.bench.configurations import Configuration

SHAPES = {
    "One rank, two threads": {"threads": 2},
    "One rank, one thread": {"threads": 1},
    "Two ranks, one thread each": {"threads": 1, "tensor_parallel": 2},
}


def peak_gigabytes(model: str, ranks: int) -> list[float]:
    """Of each rank, on Linux, after loading and one answer."""
    with LLM(model, tensor_parallel=ranks, progress=False) as llm:
        llm.chat(harness.stories(1), SamplingParams(temperature=0, max_tokens=16))
        statuses = [
            Path(f"/proc/{one.pid}/status").read_text() for one in (psutil.Process(), *psutil.Process().children())
        ]
    return [int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9 for status in statuses]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=harness.LARGE)
    parser.add_argument("--count", type=int, default=2)
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        [alone], sharded = (fresh.submit(peak_gigabytes, arguments.model, ranks).result() for ranks in (1, 2))
    shares = ", ".join(f"{one:.2f} GB ({one / alone:.0%})" for one in sharded)
    print(f"Peak memory: {alone:.2f} GB alone; on two ranks {shares}")

    configurations = [Configuration({"draft": ["none"], **options}) for options in SHAPES.values()]
    tasks = harness.tasks(
        harness.stories(arguments.count), SamplingParams(temperature=0, max_tokens=arguments.max_tokens)
    )
    results = harness.run(
        EngineComparison(arguments.model, {"kv_cache_gb": 0.2}, configurations, tasks, arguments.repeats)
    )
    first = results[0].overall
    harness.print_table(
        ["", "Time per token, ms", "Speed against the first", "First token, s"],
        (
            [
                name,
                f"{1000 * one.tpot_seconds:.0f}",
                f"{first.tpot_seconds / one.tpot_seconds:.2f}",
                f"{one.ttft_seconds:.2f}",
            ]
            for name, one in zip(SHAPES, (result.overall for result in results), strict=True)
        ),
    )


if __name__ == "__main__":
    main()
