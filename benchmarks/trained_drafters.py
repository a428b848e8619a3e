"""Tokens per step and decoding speed-up of the three drafters that recipes/smollm2_135m.sh trains."""

import argparse
from pathlib import Path

import harness

from sooner import SamplingParams
from sooner.bench.arms import Arm
from sooner.bench.contest import EngineContest
from sooner.train.recipe import KINDS


def arms_for(folder: Path) -> dict[str, Arm]:
    arms = {"plain": Arm({"draft": ["none"]}), "`suffix` alone": Arm({"draft": ["suffix"]})}
    for method, kind in KINDS.items():
        alone = {"draft": ["none", str(folder / method)]}
        arms[f"{kind}, chain"] = Arm({"draft": ["none", f"{folder / method}:tree=false"], "draft_tokens": 4})
        for nodes in (4, 8, 16, 32) if method == "dflash" else (16,):
            arms[f"{kind}, tree of {nodes}"] = Arm(alone | {"draft_tokens": nodes})
        arms[f"{kind}, planner"] = Arm(alone)
        arms[f"{kind} and `suffix`, planner"] = Arm({"draft": ["suffix", str(folder / method)]})
    return arms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds eagle3, dflash and dspark")
    parser.add_argument("workload", help="Spec-Bench, or 'stories'")
    parser.add_argument("--model", default=harness.SMALL)
    parser.add_argument("--count", type=int, default=16)
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()

    params = SamplingParams(temperature=arguments.temperature, max_tokens=arguments.max_tokens)
    tasks = harness.tasks(harness.workload(arguments.workload, arguments.count, ["chat"]), params)
    arms = arms_for(arguments.folder)
    plain, *results = harness.run(EngineContest(arguments.model, {}, list(arms.values()), tasks, arguments.repeats))
    print(f"Plain decoding: {1 / plain.overall.tpot_seconds:.1f} tokens/s")
    harness.print_table(
        ["Drafter", "Tokens per step", "Decoding speed-up"],
        (
            [name, f"{one.overall.tokens_per_step:.2f}", harness.spell(one.overall.decode_speedup)]
            for name, one in zip(list(arms)[1:], results, strict=True)
        ),
    )


if __name__ == "__main__":
    main()
