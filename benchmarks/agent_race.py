"""Replays a recorded agent conversation against `sooner serve` and its peers, each started afresh for every round.

Every turn sends the recorded history, so that all engines read the same prompts, and may be as long as the recorded
answer. Tools' results go as users' messages, since each engine would otherwise describe them in words of its own.
A peer tries its likeliest modes in the first round, and keeps the best.
"""

import argparse
import json
import re
import time
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import harness
from llama_cpp_peer import IkLlamaCpp, LlamaCpp
from race import SOONER, WARM_UP

from sooner.finding.lookup import find_model
from sooner.text.tokenizer import Tokenizer

MODES = ("plain", "short n-gram", "both")
_SPEAKER = re.compile(r"(?:^|\n\n)(user|assistant|tool):\n")


class Run(NamedTuple):
    seconds: float
    waiting: float
    """For the turns' first tokens."""
    tokens: int


def read_turns(path: Path, group: str, count: int, model: str) -> list[dict]:
    """From lines whose `prompt` is the history, with each message under a line such as "user:"."""
    tokenizer, turns = Tokenizer.from_folder(find_model(model)), []
    for line in map(json.loads, path.read_text().splitlines()):
        if line.get("group") == group and len(turns) < count:
            parts = _SPEAKER.split(line["prompt"].removesuffix("assistant:\n").rstrip())[1:]
            messages = [
                {"role": "user" if role == "tool" else role, "content": text}
                for role, text in zip(parts[::2], parts[1::2], strict=True)
            ]
            turns.append({"messages": messages, "max_tokens": len(tokenizer.encode(line["response"]))})
    if len(turns) < count:
        raise SystemExit(f"{group} has only {len(turns)} turns")
    return turns


def converse(url: str, turns: list[dict]) -> Run:
    url += "/v1/chat/completions"
    harness.post(url, {"messages": WARM_UP, "max_tokens": 8}).read()
    options = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    started, waiting, tokens = time.perf_counter(), 0.0, 0
    for turn in turns:
        sent, first = time.perf_counter(), None
        for event in harness.events(harness.post(url, turn | options)):
            if any(choice["delta"].get("content") for choice in event["choices"]):
                first = first or time.perf_counter()
        waiting += (first or time.perf_counter()) - sent
        tokens += event["usage"]["completion_tokens"]
    return Run(time.perf_counter() - started, waiting, tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traces", type=Path)
    parser.add_argument("group", help="the conversation's name in that file")
    parser.add_argument("--llama-cpp", type=LlamaCpp, metavar="DIR", help=LlamaCpp.LAYOUT)
    parser.add_argument("--ik", type=IkLlamaCpp, metavar="DIR", help="the same for ik_llama.cpp")
    parser.add_argument("--model", default=harness.LARGE)
    parser.add_argument("--weights", default="int8")
    parser.add_argument("--modes", nargs="+", default=MODES, choices=LlamaCpp.MODES)
    parser.add_argument("--turns", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    turns = read_turns(arguments.traces, arguments.group, arguments.turns, arguments.model)
    peers = {peer.NAME: peer for peer in (arguments.ik, arguments.llama_cpp) if peer}

    def start(engine: str, file: str, mode: str) -> AbstractContextManager[str]:
        if engine == SOONER:
            return harness.serving(arguments.model, "--weights", file)
        return peers[engine].serving(file, mode, context=8192)

    runs: dict[tuple[str, str, str], list[Run]] = {(SOONER, arguments.weights, "no flags"): []}
    for name, peer in peers.items():
        runs |= {(name, file, mode): [] for file in peer.files_like(arguments.weights) for mode in arguments.modes}
    for number in range(arguments.rounds):
        for entrant in list(runs)[:: -1 if number % 2 else 1]:
            with start(*entrant) as url:
                runs[entrant].append(converse(url, turns))
            print(*entrant, runs[entrant][-1], flush=True)
        fastest_last = sorted(runs, key=lambda entrant: -runs[entrant][0].seconds)
        best = {entrant[0]: entrant for entrant in fastest_last}.values()
        runs = {entrant: own for entrant, own in runs.items() if entrant in best}

    ours = next(iter(runs.values()))
    harness.print_table(
        ["Engine", "Seconds", "Of those, until first tokens", "Tokens written", "Times Sooner's"],
        (
            [
                ", ".join(entrant),
                *(f"{mean(figures):.1f}" for figures in zip(*own, strict=True)),
                ", ".join(f"{theirs.seconds / one.seconds:.2f}" for one, theirs in zip(ours, own, strict=True)),
            ]
            for entrant, own in runs.items()
        ),
    )


if __name__ == "__main__":
    main()
