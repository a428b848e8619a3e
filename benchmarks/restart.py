"""Seconds to a long prompt's first token in a fresh process, computed and from the KV store; and what writing costs."""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import harness

from sooner import SamplingParams
from sooner.loading.assembly import Assembly, assemble
from sooner.loading.sharing import Sharing
from sooner.options import Options
from sooner.replies import Stats

CHECKED_TOKENS = 8
COST_PROMPT_TOKENS, COST_ANSWER_TOKENS = 448, 33
SETTLE_SECONDS = 0.3
"""So that one engine's last writes do not fall into the other's turn."""


def ask(assembly: Assembly, length: int, max_tokens: int, salt: str | None = None) -> tuple[Stats, Any]:
    engine = assembly.engine
    text = " ".join(turns[0]["content"] for turns in harness.stories(576))
    prompt = (engine.tokenizer.encode(text) * (length // 576 + 1))[:length]
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=0, cache_salt=salt)
    engine.add(request := engine.prepare(prompt, params))
    while not engine.is_idle:
        engine.step()
    return request.stats, (request.reply.token_ids, [request.reply.logprobs.own(at) for at in range(max_tokens)])


def first_token(model: str, length: int, options: dict[str, Any]) -> tuple[Stats, Any, str]:
    with closing(harness.load_engine(model, **options, draft="auto:search=false")) as assembly:
        return *ask(assembly, length, CHECKED_TOKENS), harness.describe(assembly)


def cost_of_writing(model: str, length: int, options: dict[str, Any], rounds: int) -> list[list[Stats]]:
    """Two engines on one copy of the weights take turns, one without the store. Every prompt is new to them."""
    sharing, results = Sharing(engines=2), [[], []]
    plain = options | {"draft": "none", "progress": False}
    with ExitStack() as stack:
        assemblies = [
            stack.enter_context(closing(assemble(model, Options(**plain | changes), sharing)))
            for changes in ({"kv_store": None}, {})
        ]
        for assembly in assemblies:
            ask(assembly, 32, 2, "warm-up")
        for number in range(rounds):
            for side in (0, 1) if number % 2 else (1, 0):
                time.sleep(SETTLE_SECONDS)
                results[side].append(ask(assemblies[side], length, COST_ANSWER_TOKENS, str(number))[0])
    return results


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def prepare_page_cache(folder: str, *, drops: bool) -> None:
    """Written back in either case. On a virtual machine, the host may still hold what the guest drops."""
    for path in Path(folder).rglob("*.kv"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            if drops:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            else:
                file.read()


def compare_restarts(model: str, length: int, options: dict[str, Any], restarts: int) -> None:
    cold, expected, description = in_fresh_process(first_token, model, length, options)
    size = sum(path.stat().st_size for path in Path(options["kv_store"]).rglob("*.kv"))
    print(f"{description}; {cold.prompt_tokens:,} tokens; {size / 1e9:.2f} GB stored")

    def row(name: str, stats: Stats) -> list[object]:
        seconds = stats.first_token_seconds
        return [name, stats.cached_tokens, f"{seconds:.2f}", f"{cold.first_token_seconds / seconds:.1f}"]

    def restart(drops: bool) -> list[object]:
        prepare_page_cache(options["kv_store"], drops=drops)
        stats, answer, _ = in_fresh_process(first_token, model, length, options)
        if answer != expected:
            raise SystemExit("the text or its logprobs differ after a restart")
        return row("Stored, on the disk" if drops else "Stored, in the page cache", stats)

    rows = [row("Computed", cold), *map(restart, [False, True] * restarts)]
    harness.print_table(["Prompt", "Cached tokens", "First token (s)", "Times sooner"], rows)


def compare_writing(model: str, length: int, options: dict[str, Any], rounds: int) -> None:
    rows = [
        [
            name,
            f"{statistics.median(one.prompt_tokens / one.first_token_seconds for one in runs):.1f}",
            f"{statistics.median((one.output_tokens - 1) / one.decode_seconds for one in runs):.1f}",
        ]
        for name, runs in zip(
            ("Off", "Writing"), in_fresh_process(cost_of_writing, model, length, options, rounds), strict=True
        )
    ]
    print(f"\nMedians of {rounds} prompts of {length} tokens, without drafters")
    harness.print_table(["Store", "Prompt tokens/s", "Answer tokens/s"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=harness.LARGE)
    parser.add_argument("--weights", default="int8")
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--restarts", type=int, default=2, help="of each kind; 0 leaves this part out")
    parser.add_argument("--rounds", type=int, default=2, help="for the cost of writing; 0 leaves this part out")
    parser.add_argument("--folder", default="/var/tmp", help="holds a temporary store; it must be on a disk")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=arguments.folder) as store:
        options = {"weights": arguments.weights, "kv_cache_dtype": arguments.kv_cache_dtype, "kv_store": store}
        if arguments.restarts:
            compare_restarts(arguments.model, arguments.tokens, options, arguments.restarts)
        if arguments.rounds:
            compare_writing(arguments.model, min(arguments.tokens, COST_PROMPT_TOKENS), options, arguments.rounds)


if __name__ == "__main__":
    main()
