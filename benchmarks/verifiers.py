"""Tokens per step under each verifier, with the 135M model drafting alone. Nothing here is timed."""

import argparse
import random
import statistics

import harness

from sooner import LLM, SamplingParams

ARMS = (("match", False), ("rejection", False), ("block", False), ("match", True), ("rejection", True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("workload")
    parser.add_argument("--categories", nargs="*", default=["chat"])
    parser.add_argument("--count", type=int, default=16)
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--chain", type=int, default=4)
    parser.add_argument("--tree", type=int, default=8)
    arguments = parser.parse_args()

    conversations = harness.workload(arguments.workload, arguments.count, arguments.categories)
    generator = random.Random(0)
    print("| Verifier | Guesses | T = 0 | T = 0.7 | T = 1 |\n|---|---|---|---|---|")
    for verifier, branches in ARMS:
        size, cells = arguments.tree if branches else arguments.chain, []
        draft = ["none", f"{harness.SMALL}:tree={branches}"]
        with LLM(arguments.model, draft=draft, verifier=verifier, draft_tokens=size, seed=0, progress=False) as llm:
            for temperature in (0, 0.7, 1):
                replies = llm.chat(
                    conversations, SamplingParams(temperature=temperature, max_tokens=arguments.max_tokens)
                )
                samples = [replies, *(generator.choices(replies, k=len(replies)) for _ in range(500))]
                means = [
                    sum(one.stats.output_tokens - 1 for one in sample) / sum(one.stats.steps for one in sample)
                    for sample in samples
                ]
                cells.append(f"{means[0]:.2f} ± {statistics.stdev(means):.2f}")
        print(f"| {verifier} | {'tree' if branches else 'chain'} of {size} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
