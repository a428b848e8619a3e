"""The server's throughput against the library's, prompts included, with streaming clients on the same machine.

Each round gives both the same new prompts, in turns.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor

import harness

from sooner import LLM, SamplingParams


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=harness.SMALL)
    parser.add_argument("--concurrency", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--max-tokens", type=int, default=96)
    arguments = parser.parse_args()

    width, options = arguments.concurrency, {"temperature": 0.7, "seed": 1, "max_tokens": arguments.max_tokens}
    stories = harness.stories(width * (arguments.rounds + 1))
    with (
        LLM(arguments.model, progress=False) as llm,
        harness.serving(arguments.model) as url,
        ThreadPoolExecutor(width) as pool,
    ):

        def ask(messages: harness.Conversation) -> str:
            with harness.post(
                f"{url}/v1/chat/completions", {"messages": messages, "stream": True, **options}
            ) as response:
                return "".join(event["choices"][0]["delta"].get("content", "") for event in harness.events(response))

        arms = {
            "library": lambda wave: [reply.text for reply in llm.chat(wave, SamplingParams(**options))],
            "server": lambda wave: list(pool.map(ask, wave)),
        }
        ratios = []
        for number in range(arguments.rounds + 1):
            texts, seconds = {}, {}
            for name in sorted(arms, reverse=number % 2 == 1):
                started = time.perf_counter()
                texts[name] = arms[name](stories[number * width : (number + 1) * width])
                seconds[name] = time.perf_counter() - started
            if texts["library"] != texts["server"]:
                raise SystemExit("the texts differ")
            ratios.append(seconds["library"] / seconds["server"])
        # The first round touches each engine's memory for the first time.
        print(
            f"{harness.describe(llm)}; {width} at a time: served / library = {harness.median_with_interval(ratios[1:])}"
        )


if __name__ == "__main__":
    main()
