"""Time and memory per token as the suffix index fills, and once it is full and evicts.

Each kind of text runs in a fresh process, so that the peak of its resident memory is its own.
"""

import argparse
import itertools
import json
import multiprocessing
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from numpy.typing import NDArray

from sooner.drafters.suffix import SuffixIndex

RESPONSE_TOKENS = 250
VOCAB_SIZE = 49152

Tokens = NDArray[np.int32]


def read_responses(path: Path, tokenizer_name: str) -> Tokens:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained(tokenizer_name)
    lines = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return np.array([token for line in lines for token in tokenizer.encode(line["response"]).ids], np.int32)


def pieces(kind: str, natural: Tokens | None) -> Iterator[Tokens]:
    """Endless text. Natural text is drawn from the traces, with a tenth of the tokens changed so that it stays new."""
    rng = np.random.default_rng(0)
    while True:
        if kind == "random":
            yield rng.integers(VOCAB_SIZE, size=RESPONSE_TOKENS, dtype=np.int32)
        elif natural is None:
            yield np.full(RESPONSE_TOKENS, 7, np.int32)
        else:
            begin = rng.integers(len(natural) - RESPONSE_TOKENS)
            changed = rng.random(RESPONSE_TOKENS) < 0.1
            yield np.where(changed, rng.choice(natural, RESPONSE_TOKENS), natural[begin : begin + RESPONSE_TOKENS])


def peak_bytes() -> int:
    if sys.platform == "linux":
        # Unlike ru_maxrss, this is not inherited from the parent process.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def time_draft(index: SuffixIndex, text: Iterator[Tokens]) -> float:
    requests = range(1, 65)
    for request in requests:
        index.start(request, next(text))
    began = time.perf_counter()
    index.draft(requests)
    seconds = time.perf_counter() - began
    for request in requests:
        index.stop(request)
    return seconds / len(requests)


def measure(kind: str, natural: Tokens | None, marks: list[int]) -> None:
    text = pieces(kind, natural)
    next(text)
    baseline = psutil.Process().memory_info().rss
    index = SuffixIndex(marks[-1])
    # A lazy request never indexes its own text, so the endless response measures the shared part and its raw tokens.
    index.start(0, [], lazy=True)
    for fed, mark in itertools.pairwise([0, *marks, marks[-1] * 3 // 2]):
        seconds = []
        for piece in itertools.islice(text, (mark - fed) // RESPONSE_TOKENS):
            began = time.perf_counter()
            if kind == "repeated":
                index.extend([0], [piece])
            else:
                index.preload([piece])
            seconds.append(time.perf_counter() - began)
        stored = index.shared_tokens
        cells = [
            kind,
            f"{mark:,}",
            f"{stored:,}",
            f"{sum(seconds) / (mark - fed) * 1e9:.0f}",
            f"{max(seconds) * 1e3:.1f}",
            f"{(peak_bytes() - baseline) / stored:.1f}",
            f"{median(time_draft(index, text) for _ in range(5)) * 1e6:.1f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=Path, help="JSON Lines with `response` texts; adds natural text")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--millions", type=float, nargs="+", default=[1, 2, 5, 10], help="the last is the bound")
    args = parser.parse_args()

    kinds: dict[str, Tokens | None] = {"random": None, "repeated": None}
    if args.traces:
        kinds["natural"] = read_responses(args.traces, args.tokenizer)
    marks = sorted({round(millions * 1e6) for millions in args.millions})
    print("| Text | Fed | Stored | ns per token | Slowest call, ms | Peak bytes per token | µs per draft |")
    print("|---|---|---|---|---|---|---|", flush=True)
    for kind, natural in kinds.items():
        process = multiprocessing.get_context("spawn").Process(target=measure, args=(kind, natural, marks))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"measuring {kind} text failed")


if __name__ == "__main__":
    main()
