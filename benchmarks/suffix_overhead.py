"""How long suffix drafting blocks the decoding loop: against ArcticInference, and synchronous against asynchronous.

Every contender is fed the same recorded tokens at the same pace, whatever it drafts, and their runs are interleaved.
Arctic runs in its own environment, where this file is started again with --arctic-child.
"""

import argparse
import itertools
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

MAX_NODES = 32
GPU_STEP_SECONDS = 0.012
WARM_UP_STEPS = 3

Trace = tuple[list[int], list[int]]


@dataclass(frozen=True)
class Load:
    """Earlier responses to learn from, then requests that each gain `pace` tokens a step."""

    history: list[list[int]]
    requests: list[Trace]
    pace: int

    def steps(self) -> Iterator[list[list[int]]]:
        for begin in range(0, len(self.requests[0][1]), self.pace):
            yield [response[begin : begin + self.pace] for _, response in self.requests]


def read_traces(path: Path, tokenizer_name: str) -> list[Trace]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained(tokenizer_name)

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False).ids

    lines = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return [(encode(line["prompt"]), encode(line["response"])) for line in lines]


def make_load(traces: list[Trace], requests: int, steps: int, pace: int) -> Load:
    """Half of the traces are history. Requests come from the rest; a response that is too short runs into the next."""
    live = traces[1::2]
    length = (WARM_UP_STEPS + steps) * pace
    chosen = []
    for request in range(requests):
        first = request * len(live) // requests
        text = itertools.cycle(token for _, response in live[first:] + live[:first] for token in response)
        chosen.append((live[first][0], list(itertools.islice(text, length))))
    return Load([response for _, response in traces[::2]], chosen, pace)


def time_steps(load: Load, step: Callable[[list[list[int]]], int], pause: float) -> tuple[float, float]:
    """The median seconds in `step`, and the mean of the node counts that it returns, per request."""
    seconds, nodes = [], []
    for new_tokens in load.steps():
        began = time.perf_counter()
        nodes.append(step(new_tokens))
        seconds.append(time.perf_counter() - began)
        if pause:
            time.sleep(pause)
    return median(seconds[WARM_UP_STEPS:]), sum(nodes) / len(nodes) / len(load.requests)


def run_arctic(load: Load, pause: float) -> tuple[float, float]:
    from arctic_inference.suffix_decoding import SuffixDecodingCache

    cache = SuffixDecodingCache(max_tree_depth=64)
    for request, response in enumerate(load.history, len(load.requests)):
        cache.start_request(request, [])
        cache.add_active_response(request, response)
        cache.stop_request(request)
    texts = [list(prompt) for prompt, _ in load.requests]
    for request, text in enumerate(texts):
        cache.start_request(request, text)

    def step(new_tokens: list[list[int]]) -> int:
        nodes = 0
        for request, (text, tokens) in enumerate(zip(texts, new_tokens, strict=True)):
            text += tokens
            cache.add_active_response(request, tokens)
            draft = cache.speculate(request, text[-64:], MAX_NODES, max_spec_factor=4, use_tree_spec=True)
            nodes += len(draft.token_ids)
        return nodes

    return time_steps(load, step, pause)


def run_drafter(load: Load, update: str, pause: float) -> tuple[float, float]:
    from sooner.drafters.base import DraftContext, Outcome
    from sooner.drafters.suffix import SuffixDrafter
    from sooner.tree import DraftTree

    drafter = SuffixDrafter(update=update)
    drafter.preload(load.history)
    contexts = [
        DraftContext(request, list(prompt), len(prompt), max_nodes=MAX_NODES, max_depth=MAX_NODES)
        for request, (prompt, _) in enumerate(load.requests)
    ]
    outcomes = [Outcome(context, [], DraftTree(), 0) for context in contexts]

    def step(new_tokens: list[list[int]]) -> int:
        for outcome, tokens in zip(outcomes, new_tokens, strict=True):
            outcome.context.tokens += tokens
            outcome.new_tokens = tokens
        drafter.observe(outcomes, None)
        return sum(map(len, drafter.draft(contexts)))

    result = time_steps(load, step, pause)
    drafter.close()
    return result


def run_update_alone(load: Load, asynchronous: bool, is_empty: bool = False) -> float:
    """Seconds that the update blocks a step: its call, and the wait for its end after the stand-in forward pass.

    With `is_empty` the same calls carry no requests. That is the price of calling from a Python that the pause has
    left cold, which the engine does not pay for the update: there the tokens travel with the draft call.
    """
    from sooner.drafters.suffix import SuffixIndex

    with SuffixIndex(asynchronous=asynchronous) as index:
        index.preload(load.history)
        requests = range(len(load.requests))
        for request, (prompt, _) in enumerate(load.requests):
            index.start(request, prompt)

        def step(new_tokens: list[list[int]]) -> int:
            index.flush()
            index.extend(*(((), ()) if is_empty else (requests, new_tokens)))
            return 0

        return time_steps(load, step, GPU_STEP_SECONDS)[0]


def compare_with_arctic(load: Load, interpreter: str, rounds: int) -> None:
    def in_child(pause: float) -> Any:
        command = [interpreter, __file__, "--arctic-child"]
        job = json.dumps([vars(load), pause])
        output = subprocess.run(command, input=job, stdout=subprocess.PIPE, text=True, check=True)
        return json.loads(output.stdout.splitlines()[-1])

    print(f"Update and drafting, {len(load.requests)} requests, at most {MAX_NODES} nodes\n")
    print("| Between steps | Drafter | ms per step | Of Arctic's | Nodes per request |\n|---|---|---|---|---|")
    # A pause cools the processor's caches, so every contender gets the same one.
    for pause, updates in [(0.0, ["sync"]), (GPU_STEP_SECONDS, ["sync", "async"])]:
        runs = [[in_child(pause), *(run_drafter(load, update, pause) for update in updates)] for _ in range(rounds)]
        for column, name in enumerate(["Arctic, tree, factor 4", *(f"Sooner, {update}" for update in updates)]):
            seconds = median(run[column][0] for run in runs)
            ratio = median(run[column][0] / run[0][0] for run in runs)
            print(f"| {pause * 1e3:g} ms | {name} | {seconds * 1e3:.2f} | {ratio:.2f} | {runs[0][column][1]:.1f} |")
    print()


def compare_modes(loads: list[Load], rounds: int) -> None:
    print(f"Milliseconds blocked per step, around a {GPU_STEP_SECONDS * 1e3:g} ms step that releases the GIL\n")
    columns = ["Requests", "Empty call", "Update, sync", "Update, async", "With drafting, sync", "With drafting, async"]
    columns += ["Update hidden", "Net of the empty call"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for load in loads:
        runs = [
            [run_update_alone(load, False, is_empty=True)]
            + [run_update_alone(load, asynchronous) for asynchronous in (False, True)]
            + [run_drafter(load, update, GPU_STEP_SECONDS)[0] for update in ("sync", "async")]
            for _ in range(rounds)
        ]
        ms = " | ".join(f"{median(column) * 1e3:.3f}" for column in zip(*runs, strict=True))
        hidden = median(1 - overlapped / blocking for _, blocking, overlapped, *_ in runs)
        net = median((blocking - overlapped) / (blocking - empty) for empty, blocking, overlapped, *_ in runs)
        print(f"| {len(load.requests)} | {ms} | {hidden:.0%} | {net:.0%} |", flush=True)


def main() -> None:
    if sys.argv[1:] == ["--arctic-child"]:
        fields, pause = json.load(sys.stdin)
        print(json.dumps(run_arctic(Load(**fields), pause)))
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="JSON Lines with `prompt` and `response` texts")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--arctic-python", help="an interpreter that has arctic-inference")
    parser.add_argument("--requests", type=int, nargs="*", default=[1, 4, 16, 64, 256])
    parser.add_argument("--pace", type=int, default=4, help="tokens that a request gains in a step")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    traces = read_traces(args.traces, args.tokenizer)
    if args.arctic_python:
        compare_with_arctic(make_load(traces, 64, args.steps, args.pace), args.arctic_python, args.rounds)
    compare_modes([make_load(traces, count, args.steps, args.pace) for count in args.requests], args.rounds)


if __name__ == "__main__":
    main()
