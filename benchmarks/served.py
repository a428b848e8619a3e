"""The server's throughput against the library's, prompts included, with streaming clients on the same machine.

Each round gives both the same new prompts, in turns.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import harness

from sooner import LLM, SamplingParams

Configuration = Callable[[Sequence[harness.Conversation]], list[str]]


def clients_of(url: str, options: dict[str, Any]) -> Configuration:
    """A streaming client for each prompt, all at once."""

    def ask(messages: harness.Conversation) -> str:
        with harness.post(f"{url}/v1/chat/completions", {"messages": messages, "stream": True, **options}) as response:
            return "".join(event["choices"][0]["delta"].get("content", "") for event in harness.events(response))

    def ask_all(wave: Sequence[harness.Conversation]) -> list[str]:
        with ThreadPoolExecutor(len(wave)) as pool:
            return list(pool.map(ask, wave))

    return ask_all


def time_in_turns(
    configurations: Sequence[Configuration], prompts: Sequence[harness.Conversation], width: int
) -> list[list[float]]:
    """Each one's seconds in each round. The first round is left out: it touches the engines' memory first."""
    rounds = []
    for start in range(0, len(prompts), width):
        texts, seconds = set(), [0.0] * len(configurations)
        for index in sorted(range(len(configurations)), reverse=len(rounds) % 2 == 1):
            started = time.perf_counter()
            texts.add(tuple(configurations[index](prompts[start : start + width])))
            seconds[index] = time.perf_counter() - started
        if len(texts) > 1:
            raise SystemExit("the texts differ")
        rounds.append(seconds)
    return rounds[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=harness.SMALL)
    parser.add_argument("--concurrency", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--max-tokens", type=int, default=96)
    arguments = parser.parse_args()

    width, options = arguments.concurrency, {"temperature": 0.7, "seed": 1, "max_tokens": arguments.max_tokens}
    stories = harness.stories(width * (arguments.rounds + 1))
    with LLM(arguments.model, progress=False) as llm, harness.serving(arguments.model) as url:
        configurations = [
            lambda wave: [reply.text for reply in llm.chat(wave, SamplingParams(**options))],
            clients_of(url, options),
        ]
        ratios = [library / server for library, server in time_in_turns(configurations, stories, width)]
        print(f"{harness.describe(llm)}; {width} at a time: served / library = {harness.median_with_interval(ratios)}")


if __name__ == "__main__":
    main()
