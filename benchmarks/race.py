"""Races `sooner serve` against llama.cpp and ik_llama.cpp. They take turns, each started afresh for every measurement.

Sooner runs untuned, and finds the draft model itself. A peer tries its files of a like size and its likeliest modes in
the first round, and keeps the best. With --weights Q4_K_M or another type, all engines run that file of the peer's.

Every measurement is appended to RESULTS, from which a stopped race resumes and race_report.py draws its tables.
"""

import argparse
import inspect
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import harness
from llama_cpp_peer import FORMATS, IkLlamaCpp, LlamaCpp

from sooner.finding.lookup import find_model
from sooner.text.tokenizer import Tokenizer

SOONER = "Sooner"
OWN_MODES = {
    "no flags": (),
    "plain": ("--draft", "none"),
    "--draft": ("--draft", harness.SMALL),
    "int8 cache": ("--kv-cache-dtype", "int8"),
}
WITHOUT_DRAFT_MODEL = ("plain", "n-gram", "short n-gram")
WARM_UP = [{"role": "user", "content": "Name three rivers."}]


class Trial(NamedTuple):
    workload: str
    categories: tuple[str, ...]
    count: int
    max_tokens: int
    modes: tuple[str, ...] = ("plain",)
    """The peers' candidates."""
    own_modes: tuple[str, ...] = ("no flags",)
    concurrency: int = 1
    prompt_tokens: int = 0
    """If any, the prompt asks about this much of Python's argparse."""


class Entrant(NamedTuple):
    engine: str
    file: str
    mode: str


_LONG = Trial("", (), 1, 96, ("plain", "draft model"), ("no flags", "int8 cache"))
TRIALS = {
    "Plain decoding": Trial("spec_bench", ("writing", "stem"), 2, 48, own_modes=("plain",)),
    "Prefill": Trial("spec_bench", ("summarization",), 1, 2, own_modes=("plain",)),
    "Chat": Trial("spec_bench", harness.CHAT_CATEGORIES, 4, 96, ("plain", "draft model", "both")),
    "Code editing": Trial("editing", (), 3, 160, ("short n-gram", "both")),
    "8 at a time": Trial("spec_bench", harness.CHAT_CATEGORIES, 8, 48, concurrency=8),
    "32 at a time": Trial("spec_bench", ("qa",), 32, 32, concurrency=32),
    "After 4,000 tokens": _LONG._replace(prompt_tokens=4000),
    "After 8,000 tokens": _LONG._replace(prompt_tokens=7950, modes=("plain",)),
}


def write_long_prompt(folder: str, model: str, tokens: int) -> Path:
    tokenizer = Tokenizer.from_folder(find_model(model))
    code = tokenizer.decode(tokenizer.encode(inspect.getsource(argparse))[:tokens])
    message = {"role": "user", "content": f"```python\n{code}\n```\nExplain at length what this code is for."}
    path = Path(folder) / "long.jsonl"
    path.write_text(json.dumps({"messages": [message]}))
    return path


def measure(url: str, trial: Trial, workload: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    harness.post(f"{url}/v1/chat/completions", {"model": arguments.model, "messages": WARM_UP, "max_tokens": 8}).read()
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


def start(entrant: Entrant, trial: Trial, arguments: argparse.Namespace) -> AbstractContextManager[str]:
    engine, file, mode = entrant
    if engine != SOONER:
        context = max(4096, 512 * trial.concurrency, trial.prompt_tokens + 242)
        return arguments.peers[engine].serving(file, mode, trial.concurrency, context)
    if file in FORMATS:
        return harness.serving(arguments.model, "--weights", file, *OWN_MODES[mode])
    path = next(iter(arguments.peers.values())).file(file)
    return harness.serving(str(path), "--served-model-name", arguments.model, *OWN_MODES[mode])


def entrant_of(result: dict[str, Any]) -> Entrant:
    return Entrant(*map(result.get, Entrant._fields))


def best_of(engine: str, results: list[dict[str, Any]]) -> Entrant:
    """Of one trial and format: what decoded fastest in the first round."""
    tried = [one for one in results if (one["engine"], one["round"]) == (engine, 0)]
    return entrant_of(max(tried, key=lambda one: one["decode_tok_s"]))


def candidates(peer: LlamaCpp, weights: str, trial: Trial) -> Iterator[Entrant]:
    needs_no_model = len(trial.modes) > 1 and not peer.file("draft").exists()
    modes = WITHOUT_DRAFT_MODEL if needs_no_model else trial.modes
    for file in peer.files_like(weights):
        yield from (Entrant(peer.NAME, file, mode) for mode in peer.MODES if mode in modes)


def run_trial(name: str, weights: str, round_number: int, arguments: argparse.Namespace) -> None:
    trial, lines = TRIALS[name], map(json.loads, arguments.results.read_text().splitlines())
    earlier = [one for one in lines if (one["trial"], one["weights"]) == (name, weights)]
    named = ["--draft"] * (arguments.name_draft and (name, weights) == ("Chat", "int8"))
    entrants = [Entrant(SOONER, weights, mode) for mode in (*trial.own_modes, *named)]
    for peer in arguments.peers.values():
        entrants += [best_of(peer.NAME, earlier)] if round_number else candidates(peer, weights, trial)
    for entrant in entrants if round_number % 2 else entrants[::-1]:
        if any((one["round"], entrant_of(one)) == (round_number, entrant) for one in earlier):
            continue
        with tempfile.TemporaryDirectory() as folder, start(entrant, trial, arguments) as url:
            if trial.prompt_tokens:
                workload = write_long_prompt(folder, arguments.model, trial.prompt_tokens)
            else:
                workload = getattr(arguments, trial.workload)
            figures = measure(url, trial, workload, arguments)
        labels = {"trial": name, "weights": weights, "round": round_number} | entrant._asdict()
        with arguments.results.open("a") as file:
            print(json.dumps(labels | figures), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("spec_bench", type=Path)
    parser.add_argument("editing", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--llama-cpp", type=LlamaCpp, metavar="DIR", help=LlamaCpp.LAYOUT)
    parser.add_argument("--ik", type=IkLlamaCpp, metavar="DIR", help="the same for ik_llama.cpp")
    parser.add_argument("--model", default=harness.LARGE)
    parser.add_argument("--name-draft", action="store_true", help="in chat with int8, also run Sooner with --draft")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--weights", nargs="+", default=list(FORMATS))
    parser.add_argument("--trials", nargs="+", default=["Chat", "Code editing"], choices=TRIALS)
    parser.add_argument("--client", help="a script to time with, in place of `sooner bench --url`; see `measure`")
    arguments = parser.parse_args()
    arguments.peers = {peer.NAME: peer for peer in (arguments.ik, arguments.llama_cpp) if peer}
    if not arguments.peers:
        parser.error("give --llama-cpp, --ik or both")

    arguments.results.touch()
    for round_number in range(arguments.rounds):
        for weights in arguments.weights:
            for name in arguments.trials:
                run_trial(name, weights, round_number, arguments)


if __name__ == "__main__":
    main()
