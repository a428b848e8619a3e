"""Two one-thread replicas against one plain server, with streaming clients on the same machine.

Each round gives both the same new prompts, in turns. With one client, the ratio is the cost of the front.
"""

import argparse
import statistics

import harness
import psutil
from served import clients_of, time_in_turns

from sooner.system import hardware


def front_cpu_seconds() -> float:
    [front] = (child for child in psutil.Process().children() if "--replicas" in child.cmdline())
    return sum(front.cpu_times()[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=harness.SMALL)
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 8, 48])
    parser.add_argument("--plain-threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--max-tokens", type=int, default=48)
    arguments = parser.parse_args()

    flags, rounds = ("--device", "cpu", "--kv-cache-gb", "1"), arguments.rounds + 1
    stories = harness.stories(rounds * (1 + sum(arguments.concurrency)))
    with (
        harness.serving(arguments.model, *flags, "--threads", str(arguments.plain_threads)) as plain,
        harness.serving(arguments.model, *flags, "--threads", "1", "--replicas", "2") as replicated,
    ):

        def measure(width: int, max_tokens: int) -> list[list[float]]:
            options = {"temperature": 0.7, "seed": 1, "max_tokens": max_tokens, "ignore_eos": True}
            prompts = [stories.pop() for _ in range(rounds * width)]
            return time_in_turns([clients_of(plain, options), clients_of(replicated, options)], prompts, width)

        rows = []
        for width in arguments.concurrency:
            before = front_cpu_seconds()
            timings = measure(width, arguments.max_tokens)
            relaying = (front_cpu_seconds() - before) / (rounds * width * arguments.max_tokens)
            speeds = [
                width * arguments.max_tokens / statistics.median(configuration)
                for configuration in zip(*timings, strict=True)
            ]
            ratio = harness.median_with_interval([one / two for one, two in timings])
            rows.append([width, *(f"{speed:.0f}" for speed in speeds), ratio, f"{1000 * relaying:.2f}"])
        delays = [1000 * (two - one) for one, two in measure(1, 1)]

    print(f"{hardware.processor_name()}; {arguments.model}; threads of the plain server: {arguments.plain_threads}")
    harness.print_table(
        ["Clients", "Plain, tokens/s", "Two replicas, tokens/s", "Replicas / plain", "Front's CPU, ms a token"], rows
    )
    print(f"Milliseconds added to a one-token reply: {harness.median_with_interval(delays)}")


if __name__ == "__main__":
    main()
