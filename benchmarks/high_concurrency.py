"""Retrieval drafters at fixed sizes, and the planner, with 64 requests in flight."""

import argparse

import harness

from sooner import SamplingParams
from sooner.bench.comparison import EngineComparison
from sooner.bench.configurations import choose_configurations

SIZES = (32, 12)
# Without a cost for its nodes, the suffix drafter stops only at a chance of 0.1, as ArcticInference's does.
SUFFIX = "suffix:node_cost=0,min_prob=0.1"
DRAFTERS = {
    "Suffix, shared cache": f"{SUFFIX},update=sync",
    "The same, asynchronous update": f"{SUFFIX},update=async",
    "Suffix, no shared cache": f"{SUFFIX},shared=false",
    "ngram [3,5]": "ngram:min=3,max=5",
    "ngram [5,5]": "ngram:min=5,max=5",
}


def configs(drafters: dict[str, str]) -> dict[str, str]:
    sized = {f"{name}, {size}": f"{flags} draft_tokens={size}" for name, flags in drafters.items() for size in SIZES}
    return {"Plain": "draft=none", "The planner": "draft=auto", **sized}


def report(names: list[str], results: list[harness.Result]) -> None:
    harness.print_table(
        ["Configuration", "Accepted / drafted", "Mean ms per token", "Tokens/s", "Speed-up"],
        (
            [
                name,
                f"{figures.accepted_tokens:,.0f} / {figures.drafted_tokens:,.0f}",
                f"{1000 * figures.tpot_seconds:.1f}",
                f"{figures.tokens_per_second:.0f}",
                harness.format_speedup(figures.speedup) if figures.speedup else "",
            ]
            for name, figures in zip(names, (result.overall for result in results), strict=True)
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload")
    parser.add_argument("--categories", nargs="*", default=["chat", "qa", "math_reasoning"])
    parser.add_argument("--model", default=harness.SMALL)
    parser.add_argument("--weights", default="int8")
    parser.add_argument("--count", type=int, default=64)
    arguments = parser.parse_args()

    params = SamplingParams(temperature=0, max_tokens=256, ignore_eos=True)
    tasks = harness.tasks(harness.workload(arguments.workload, arguments.count, arguments.categories), params)
    named = configs({name: f"draft={drafter}" for name, drafter in DRAFTERS.items()})
    configurations = choose_configurations(list(named.values()), {}, [64])
    report(
        list(named),
        harness.run(EngineComparison(arguments.model, {"weights": arguments.weights}, configurations, tasks, 1)),
    )


if __name__ == "__main__":
    main()
