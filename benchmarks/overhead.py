"""The share of decoding time that is spent outside the forward pass's native call, streaming included.

Sampling and the suffix index are native too, but are counted as outside, so the figure is an upper bound.
"""

import argparse
import time
from typing import Any

import harness

from sooner import LLM, SamplingParams, _kernels


class TimedProgram(_kernels.Program):
    seconds = 0.0

    def run(self, *arguments: Any) -> None:
        started = time.perf_counter()
        super().run(*arguments)
        TimedProgram.seconds += time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=harness.SMALL)
    arguments = parser.parse_args()

    _kernels.Program = TimedProgram
    print("| Weights | Draft | ms a step | Outside the forward pass |\n|---|---|---|---|")
    for weights in ("auto", "int8"):
        for draft in ("none", "auto"):
            total = native = steps = 0.0
            with LLM(arguments.model, draft=draft, weights=weights, progress=False) as llm:
                for conversation in harness.stories(4):
                    pieces = llm.stream(conversation, SamplingParams(temperature=0.7, seed=1, max_tokens=128))
                    next(pieces)
                    TimedProgram.seconds, started = 0.0, time.perf_counter()
                    *_, last = pieces
                    total += time.perf_counter() - started
                    native += TimedProgram.seconds
                    steps += last.reply.stats.steps
            print(f"| {weights} | {draft} | {1000 * total / steps:.1f} | {1 - native / total:.1%} |")


if __name__ == "__main__":
    main()
