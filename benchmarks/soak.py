"""Mixed traffic against a small KV pool: a fifth of the requests hang up midway, and a tenth are malformed.

It fails on a 5xx, a hang, an answer that is not plain decoding's, a page that stays held, or memory that grows.
"""

import argparse
import json
import random
import time
import urllib.error
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import harness

from sooner import LLM, SamplingParams

OPTIONS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 1, "top_k": 40, "repetition_penalty": 1.2},
    {"temperature": 0.7, "stop": [",", " the"], "min_tokens": 3},
    {"temperature": 0.7, "n": 2, "frequency_penalty": 0.5},
    {"temperature": 0.9, "structured_outputs": {"regex": "Title: [A-Z][a-z]{3,9} of [a-z ]{5,30}"}},
    {"temperature": 0.5, "speculate": False, "cache_salt": "other"},
]
MALFORMED = [
    {"temperature": -1},
    {"messages": []},
    {"n": 10**6},
    {"guided_regex": "("},
    {"max_tokens": "many"},
    {"best_of": 9},
]
ALLOWED_GROWTH = 1.05
"""Of resident memory, from the first quarter's end to the last's."""


def read_metric(url: str, name: str) -> float:
    with urllib.request.urlopen(f"{url}/metrics") as response:
        return next(float(line.split()[-1]) for line in response.read().decode().splitlines() if line.startswith(name))


def send(url: str, number: int, job: dict[str, Any], expected: list[str]) -> str:
    generator = random.Random(number)
    chance, streams = generator.random(), generator.random() < 0.5
    body: Any = job | {"stream": streams}
    if chance < 0.1:
        body = body | generator.choice(MALFORMED) if streams else json.dumps(body).encode()[: generator.randrange(60)]
    elif chance < 0.3:
        body |= {"stream": True, "max_tokens": 200, "min_tokens": 150, "structured_outputs": None}
    try:
        with harness.post(f"{url}/v1/chat/completions", body) as response:
            if 0.1 <= chance < 0.3:
                return "dropped" if "choices" in next(harness.events(response)) else "FAILED in the stream"
            texts = [""] * len(expected)
            for event in harness.events(response) if streams else [json.load(response)]:
                for choice in event["choices"]:
                    texts[choice["index"]] += choice["delta" if streams else "message"].get("content", "")
    except urllib.error.HTTPError as error:
        return "refused" if chance < 0.1 and error.code == 400 else f"FAILED with status {error.code}"
    return "right" if texts == expected and chance >= 0.1 else "FAILED with a wrong answer"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=harness.SMALL)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--concurrency", type=int, default=64)
    parser.add_argument("--kv-cache-gb", default="0.03")
    arguments = parser.parse_args()

    stories = harness.stories(84)
    options = [
        OPTIONS[seed % len(OPTIONS)] | {"seed": seed, "max_tokens": 4 + seed % 29} for seed in range(len(stories))
    ]
    with LLM(arguments.model, draft="none", progress=False) as llm:
        replies = iter(llm.chat(stories, [SamplingParams(**one) for one in options]))
        expected = [[next(replies).text for _ in range(one.get("n", 1))] for one in options]
    jobs = [one | {"messages": story} for one, story in zip(options, stories, strict=True)]

    with (
        harness.serving(arguments.model, "--kv-cache-gb", arguments.kv_cache_gb) as url,
        ThreadPoolExecutor(arguments.concurrency) as pool,
    ):
        picks = random.Random(0).choices(range(len(jobs)), k=arguments.requests)
        endings, memory = Counter(), []
        for done, ending in enumerate(
            pool.map(lambda at: send(url, at, jobs[picks[at]], expected[picks[at]]), range(len(picks))), 1
        ):
            endings[ending] += 1
            if done % (len(picks) // 4) == 0:
                memory.append(read_metric(url, "process_resident_memory_bytes"))
        time.sleep(2)
        held, preemptions = read_metric(url, "vllm:kv_cache_usage_perc"), read_metric(url, "vllm:num_preemptions_total")
    print(f"{dict(endings)}; {preemptions:.0f} preemptions; {held:.0%} of pages held afterwards")
    print(f"Resident MB after each quarter: {', '.join(f'{size / 1e6:.0f}' for size in memory)}")
    if held or memory[-1] > ALLOWED_GROWTH * memory[0] or any(ending.startswith("FAILED") for ending in endings):
        raise SystemExit("the soak failed")


if __name__ == "__main__":
    main()
