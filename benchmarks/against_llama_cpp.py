"""Races `sooner serve` against llama-server. They take turns, and each is started afresh for every measurement.

Sooner runs untuned, with the draft model added. llama.cpp tries its likeliest modes in the first round, and keeps the
best. With --weights Q4_K_M or another type, both engines run that file of the peer's, and its draft.gguf.

Every measurement is appended to RESULTS, from which a stopped race resumes and race_report.py draws its tables.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import harness
from llama_cpp_peer import FORMATS, IkLlamaCpp, LlamaCpp

WITHOUT_DRAFT_MODEL = ("plain", "n-gram", "short n-gram")
WARM_UP = [{"role": "user", "content": "Name three rivers."}]


class Trial(NamedTuple):
    workload: str
    categories: tuple[str, ...]
    count: int
    max_tokens: int
    modes: tuple[str, ...] = ("plain",)
    """llama.cpp's candidates. Where that is plain decoding alone, at one request, Sooner does not guess either."""
    concurrency: int = 1


TRIALS = {
    "Plain decoding": Trial("spec_bench", ("writing", "stem"), 2, 48),
    "Prefill": Trial("spec_bench", ("summarization",), 1, 2),
    "Chat": Trial("spec_bench", harness.CHAT_CATEGORIES, 4, 96, ("plain", "draft model", "both")),
    "Code editing": Trial("editing", (), 3, 160, ("short n-gram", "both")),
    "8 at a time": Trial("spec_bench", harness.CHAT_CATEGORIES, 8, 48, concurrency=8),
    "32 at a time": Trial("spec_bench", ("qa",), 32, 32, concurrency=32),
}


def measure(url: str, trial: Trial, arguments: argparse.Namespace) -> dict[str, Any]:
    harness.post(f"{url}/v1/chat/completions", {"model": arguments.model, "messages": WARM_UP, "max_tokens": 8}).read()
    workload = getattr(arguments, trial.workload)
    flags = ["--count", trial.count, "--max-tokens", trial.max_tokens, "--concurrency", trial.concurrency]
    if arguments.client:
        return _output(arguments.client, url, workload, *flags, "--categories", *trial.categories)
    flags += [word for category in trial.categories for word in ("--category", category)]
    command = ["-m", "sooner", "bench", arguments.model, workload, "--url", url, "--repeats", 1, "--max-turns", 1]
    configuration = _output(*command, "--json", *flags)["arms"][-1]
    return {
        "decode_tok_s": 1 / configuration["tpot_seconds"],
        "total_tok_s": configuration["tokens_per_second"],
        "mean_ttft_s": configuration["ttft_seconds"],
    }


def _output(*words: object) -> Any:
    return json.loads(subprocess.run([sys.executable, *map(str, words)], stdout=subprocess.PIPE, check=True).stdout)


def start(mode: str, weights: str, trial: Trial, arguments: argparse.Namespace) -> AbstractContextManager[str]:
    if mode != "Sooner":
        return arguments.llama_cpp.serving(weights, mode, trial.concurrency)
    is_plain = trial.modes == ("plain",) and trial.concurrency == 1
    model, draft, flags = arguments.model, arguments.draft, ["--weights", weights]
    if weights not in FORMATS:
        model, flags = str(arguments.llama_cpp.file(weights)), ["--served-model-name", arguments.model]
        draft = draft if draft == "auto" else str(arguments.llama_cpp.file("draft"))
    return harness.serving(model, *flags, "--draft", "none" if is_plain else draft)


def contestants(round_number: int, trial: Trial, peer: LlamaCpp, earlier: list[dict[str, Any]]) -> Iterator[str]:
    tried = [one for one in earlier if one["round"] == 0 and one["mode"] != "Sooner"]
    candidates = [mode for mode in peer.MODES if mode.partition(",")[0] in trial.modes]
    modes = [max(tried, key=lambda one: one["total_tok_s"])["mode"]] if round_number else candidates
    yield from ["Sooner", *modes] if round_number % 2 else [*modes, "Sooner"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", help=LlamaCpp.LAYOUT)
    parser.add_argument("spec_bench")
    parser.add_argument("editing")
    parser.add_argument("results", type=Path)
    parser.add_argument("--model", default=harness.LARGE)
    parser.add_argument("--draft", default=harness.SMALL, help="with `auto`, neither engine has a draft model")
    parser.add_argument("--ik", action="store_true", help="the peer is ik_llama.cpp")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--weights", nargs="+", default=list(FORMATS))
    parser.add_argument("--trials", nargs="+", default=list(TRIALS), choices=TRIALS)
    parser.add_argument("--client", help="a script to time with, in place of `sooner bench --url`; see `measure`")
    arguments = parser.parse_args()
    arguments.llama_cpp = (IkLlamaCpp if arguments.ik else LlamaCpp)(arguments.peer)

    arguments.results.touch()
    for round_number in range(arguments.rounds):
        for weights in arguments.weights:
            for name in arguments.trials:
                trial = TRIALS[name]
                if arguments.draft == "auto" and len(trial.modes) > 1:
                    trial = trial._replace(modes=WITHOUT_DRAFT_MODEL)
                lines = map(json.loads, arguments.results.read_text().splitlines())
                earlier = [one for one in lines if (one["trial"], one["weights"]) == (name, weights)]
                for mode in contestants(round_number, trial, arguments.llama_cpp, earlier):
                    if any((one["round"], one["mode"]) == (round_number, mode) for one in earlier):
                        continue
                    with start(mode, weights, trial, arguments) as url:
                        figures = measure(url, trial, arguments)
                    labels = {"trial": name, "weights": weights, "round": round_number, "mode": mode}
                    with arguments.results.open("a") as file:
                        print(json.dumps(labels | figures), file=file)


if __name__ == "__main__":
    main()
