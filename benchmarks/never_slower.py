"""Speed against plain decoding where guessing is hardest: sampled stories, a busy engine, a useless draft model.

Engines share their weights and take turns step by step, so that a machine's changes of speed reach all alike. Each
round has new engines, which have learned nothing. Cells hold the median round, and its 95% interval.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import harness
import safetensors.torch
import torch

from sooner import SamplingParams
from sooner.bench.configurations import parse_config
from sooner.engine.engine import Engine
from sooner.finding.lookup import find_model
from sooner.loading.assembly import assemble
from sooner.loading.sharing import Sharing
from sooner.options import Options
from sooner.system import hardware


class Runner:
    """Answers the prompts, as many at a time as the engine's batch holds."""

    def __init__(self, engine: Engine, prompts: Sequence[list[int]], max_tokens: int, seed: int) -> None:
        self.engine, self.tokens, self.seconds, self.decoding_seconds = engine, 0, 0.0, 0.0
        self.requests = []
        for number, prompt in enumerate(prompts, seed):
            params = SamplingParams(temperature=1, max_tokens=max_tokens, seed=number)
            self.requests.append(engine.prepare(prompt, params))
            engine.add(self.requests[-1])

    def step(self) -> None:
        started = time.perf_counter()
        outcomes = self.engine.step()
        seconds = time.perf_counter() - started
        self.seconds += seconds
        self.tokens += sum(len(outcome.new_tokens) for outcome in outcomes)
        if any(len(one.context.tokens) - len(one.new_tokens) > one.context.prompt_length for one in outcomes):
            self.decoding_seconds += seconds


def race(runners: Sequence[Runner]) -> None:
    """Whoever has written least goes next."""
    while running := [runner for runner in runners if not runner.engine.is_idle]:
        min(running, key=lambda runner: (runner.tokens, runner.seconds)).step()
    if any(
        [one.tokens for one in runner.requests] != [one.tokens for one in runners[0].requests] for runner in runners
    ):
        raise SystemExit("the texts differ")


def write_useless_model(folder: str) -> None:
    """The 135M with its vocabulary shuffled."""
    shutil.copytree(find_model(harness.SMALL), folder, dirs_exist_ok=True)
    path = Path(folder) / "model.safetensors"
    weights = safetensors.torch.load_file(path)
    table = weights["model.embed_tokens.weight"]
    weights["model.embed_tokens.weight"] = table[torch.randperm(len(table), generator=torch.Generator().manual_seed(0))]
    safetensors.torch.save_file(weights, path)


def measure(arguments: argparse.Namespace, configs: dict[str, str], concurrency: int, sharing: Sharing) -> list[list]:
    """A row of the table for each configuration."""
    count, rounds = max(arguments.count, concurrency), []
    common = {"weights": arguments.weights, "threads": arguments.threads, "max_batch": concurrency, "progress": False}
    for number in range(arguments.rounds):
        with ExitStack() as stack:
            runners = []
            for config in configs.values():
                options = Options.from_keywords(common | parse_config(config))
                engine = stack.enter_context(closing(assemble(arguments.model, options, sharing))).engine
                stories = harness.stories(count * (number + 1))[-count:]
                prompts = [engine.tokenizer.encode_chat(story) for story in stories]
                runners.append(Runner(engine, prompts, arguments.max_tokens, seed=count * number))
            race(runners)
        rounds.append([(runner.seconds, runner.decoding_seconds, runner.tokens) for runner in runners])
    return [
        [
            concurrency,
            name,
            f"{statistics.median(one[at][2] / one[at][0] for one in rounds):.1f}",
            *(harness.median_with_interval([one[0][part] / one[at][part] for one in rounds]) for part in (0, 1)),
        ]
        for at, name in enumerate(configs)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=harness.SMALL)
    parser.add_argument("--weights", default="int8")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--count", type=int, default=3, help="prompts in a round, if more than run at a time")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--useless", action="store_true", help="also race a draft model that never guesses right")
    parser.add_argument("--config", action="append", default=[], help="a further configuration, as for `sooner bench`")
    arguments = parser.parse_args()

    configs = {"plain": "draft=none", "auto": "draft=auto"} | {config: config for config in arguments.config}
    with tempfile.TemporaryDirectory(suffix="-useless") as useless:
        if arguments.useless:
            write_useless_model(useless)
            configs["useless model"] = f"draft={useless}"
        sharing = Sharing(engines=len(configs))
        print(f"{hardware.processor_name()}; {arguments.model} in {arguments.weights}")
        harness.print_table(
            ["Requests at a time", "Configuration", "Tokens/s", "Speed-up", "Without prompts' own steps"],
            (row for size in arguments.concurrency for row in measure(arguments, configs, size, sharing)),
        )


if __name__ == "__main__":
    main()
