"""Speed against plain decoding where guessing is hardest: sampled stories, a busy engine, a useless draft model."""

import argparse
import shutil
import tempfile
from pathlib import Path

import harness
import safetensors.torch
import torch

from sooner import SamplingParams
from sooner.bench.comparison import EngineComparison
from sooner.bench.configurations import choose_configurations
from sooner.weights.folder import find_model


def write_useless_model(folder: str) -> None:
    """The 135M with its vocabulary shuffled."""
    shutil.copytree(find_model(harness.SMALL), folder, dirs_exist_ok=True)
    path = Path(folder) / "model.safetensors"
    weights = safetensors.torch.load_file(path)
    table = weights["model.embed_tokens.weight"]
    weights["model.embed_tokens.weight"] = table[torch.randperm(len(table), generator=torch.Generator().manual_seed(0))]
    safetensors.torch.save_file(weights, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=harness.MEDIUM)
    parser.add_argument("--concurrency", type=int, default=1)
    parser.add_argument("--count", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--config", action="append", default=[], help="a further configuration, as for `sooner bench`")
    arguments = parser.parse_args()

    params = SamplingParams(temperature=1, max_tokens=arguments.max_tokens)
    tasks = harness.tasks(harness.stories(max(arguments.count, arguments.concurrency)), params)
    with tempfile.TemporaryDirectory(suffix="-useless") as useless:
        write_useless_model(useless)
        configs = ["", f"draft={harness.SMALL}", f"draft={useless}", *arguments.config]
        configurations = choose_configurations(configs, {}, [arguments.concurrency])
        results = harness.run(EngineComparison(arguments.model, {}, configurations, tasks, arguments.repeats))
    harness.print_table(
        ["Configuration", "Tokens/s", "Speed-up", "Decoding"],
        (
            [
                one.configuration.name,
                f"{figures.tokens_per_second:.1f}",
                *map(harness.spell, (figures.speedup, figures.decode_speedup)),
            ]
            for one in results
            for figures in [one.overall]
        ),
    )


if __name__ == "__main__":
    main()
