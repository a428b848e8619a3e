"""The GPU back end against its goals, on random weights in the shape of Qwen3-8B. It needs 40 GB, and no network.

Random weights time a step truly, but their text is noise or loops, so the drafters' acceptance means little.
With --tiny and TRITON_INTERPRET=1 it runs without a GPU, to check the script alone.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import harness
import high_concurrency
import random_models
import torch

from sooner import DraftContext, Drafter, DraftTree, SamplingParams
from sooner.backends.base import Segment
from sooner.backends.gpu import product
from sooner.bench.comparison import EngineComparison
from sooner.bench.configurations import Configuration, choose_configurations
from sooner.bench.workload import Task
from sooner.cache.pages import pages_for
from sooner.engine.engine import Engine
from sooner.loading.assembly import assemble
from sooner.options import Options

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"


class Blind(Drafter):
    """Free guesses, for the synthetic verifier."""

    def draft(self, contexts: Sequence[DraftContext]) -> list[DraftTree]:
        return [DraftTree.chain([0] * context.max_depth) for context in contexts]


def seconds_of(job: Callable[[], object], calls: int = 10) -> float:
    """The median over rounds of the time per call, with the calls queued back to back."""
    times = []
    for _ in range(5 if HAS_GPU else 1):
        started = time.perf_counter()
        for _ in range(calls if HAS_GPU else 1):
            job()
        if HAS_GPU:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - started) / calls)
    return statistics.median(times)


def graphed(jobs: Sequence[Callable[[], object]]) -> Callable[[], object]:
    """So that launching costs neither side anything."""

    def run() -> None:
        for job in jobs:
            job()

    if not HAS_GPU:
        return run
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    return graph.replay


class Bench:
    def __init__(self, model: str, eagle: str, config: dict[str, Any], *, tiny: bool) -> None:
        self.model, self.eagle, self.config = model, eagle, config
        self.batch, self.prompt_tokens, self.new_tokens, self.nodes = (2, 3, 3, 3) if tiny else (64, 128, 256, 64)
        self.row_counts = (1,) if tiny else (1, 64, 512, 2048)
        # Pools are what limits the number of engines that are alive together.
        self.options = {"backend": "triton", "kv_cache_gb": 0.002 if tiny else 5, "progress": False}
        self.comparison = EngineComparison(model, self.options, [], [], 1)

    def engine(self, **options: Any) -> Engine:
        assembly = assemble(self.model, Options(**self.options | options), self.comparison.sharing)
        if " on reference" in assembly.settings:
            raise SystemExit("the kernels failed their check; run `make test-gpu`")
        return assembly.engine

    def tasks(self, count: int) -> list[Task]:
        generator, params = random.Random(0), SamplingParams(temperature=0, max_tokens=self.new_tokens, ignore_eos=True)
        vocabulary = range(self.config["vocab_size"])
        return [
            Task(n, None, generator.choices(vocabulary, k=self.prompt_tokens), params, number=n) for n in range(count)
        ]

    def race(self, configurations: Sequence[Configuration], tasks: Sequence[Task]) -> list[harness.Result]:
        self.comparison.configurations, self.comparison.tasks, self.comparison.finished = configurations, tasks, []
        return harness.run(self.comparison)

    def steps(self) -> None:
        model, start = self.engine(draft="none").model, 2 * self.prompt_tokens
        pages, generator = range(pages_for(start + self.nodes + 1)), random.Random(0)
        parents = [-1, *(generator.randrange(max(node - 8, 0), node) for node in range(1, self.nodes + 1))]
        model.forward([Segment.chain(pages, 0, [1] * start, 0)])
        one = seconds_of(partial(model.forward, [Segment.chain(pages, start, [1], 1)]))
        tree = seconds_of(partial(model.forward, [Segment(pages, start, [1] * len(parents), parents, len(parents))]))
        memory = torch.ones(2**30 if HAS_GPU else 2**10, device=DEVICE)
        bandwidth = memory.nbytes / seconds_of(memory.sum)
        streamed = (self.comparison.sharing.bytes - model.embedding.spec.bytes) / one
        print(f"One row: {1000 * one:.2f} ms, {streamed / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s (goal: 75%)")
        print(f"A tree of {self.nodes} nodes and its root: {tree / one:.2f} one-row steps (goal: 1.3)")

    def products(self) -> None:
        """Each shape runs over the matrices of all layers, so that none is found in the cache."""
        shapes: dict[tuple[int, int, bool], list[product.GpuMatrix]] = {}
        for matrix in self.comparison.sharing.matrices.values():
            shapes.setdefault((matrix.spec.outputs, matrix.spec.inputs, matrix.spec.gated), []).append(matrix)
        rows = []
        for (outputs, inputs, gated), matrices in shapes.items():
            rows.append([f"{outputs * (1 + gated)} x {inputs}"])
            for count in self.row_counts:
                table = torch.tensor([count], dtype=torch.int32, device=DEVICE)
                x = torch.randn(count, product.padded(inputs), device=DEVICE).bfloat16()
                out = x.new_empty((count, product.padded(outputs)), dtype=x.dtype if gated else torch.float32)
                ours = graphed([product.multiply(table, 0, count, x, one, out, False).run for one in matrices])
                theirs = graphed([partial(torch.matmul, x, one.weights.flatten(0, 1).T) for one in matrices])
                rows[-1].append(f"{seconds_of(theirs) / seconds_of(ours):.2f}")
        harness.print_table(["Speed against torch's (goal: 0.85), by rows", *self.row_counts], rows)

    def against_transformers(self) -> None:
        import transformers

        config = transformers.AutoConfig.from_pretrained(self.model)
        with torch.device(DEVICE):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        [task], count = self.tasks(1), min(self.new_tokens, 64)
        generate = partial(model.generate, torch.tensor([task.prompt], device=DEVICE), do_sample=False)
        whole, first = (seconds_of(partial(generate, max_new_tokens=n, min_new_tokens=n), 1) for n in (count, 1))
        del model, generate
        [ours] = self.race([Configuration().plain], [task])
        theirs, speed = (count - 1) / (whole - first), 1 / ours.overall.tpot_seconds
        print(f"Plain decoding: {speed:.1f} tokens/s, {speed / theirs:.2f}x transformers' {theirs:.1f} (goal: 2x)")

    def host_time(self) -> None:
        """A step less its passes' time on the device, which is measured by repeating them."""
        for draft in ("none", "auto"):
            engine = self.engine(draft=draft)
            for task in self.tasks(self.batch):
                engine.add(engine.prepare(task.prompt, task.params))
            forward, calls, surpluses = engine.model.forward, [], []
            engine.model.forward = lambda segments: calls.append(segments) or forward(segments)  # noqa: B023
            while not engine.is_idle and len(surpluses) < 40:
                started = time.perf_counter()
                outcomes = engine.step()
                seconds = time.perf_counter() - started
                if len(outcomes) == self.batch and all(segment.pages for segment in calls[-1]):
                    surpluses.append(seconds - seconds_of(partial(forward, calls[-1]), 3))
            del engine.model.forward
            print(f"Beside the pass, a step of {self.batch} requests with draft={draft}: ", end="")
            print(f"{1000 * statistics.median(surpluses):.2f} ms")

    def synthetic(self) -> None:
        rows = []
        for concurrency in (1, self.batch // 4 + 2):
            rows.append([concurrency])
            for length in (2, 3, 5)[: len(self.row_counts)]:
                configuration = Configuration(
                    {"draft": [Blind()], "verifier": f"synthetic:length={length}"}, concurrency
                )
                rows[-1].append(
                    harness.format_speedup(
                        self.race([configuration.plain, configuration], self.tasks(concurrency))[
                            1
                        ].overall.decode_speedup
                    )
                )
        harness.print_table(["Requests; speed-up at these tokens per step", 2, 3, 5], rows)

    def study(self) -> None:
        """Each configuration races plain decoding, which also shows that the text is the same."""
        drafters = {name: f"draft={drafter}" for name, drafter in high_concurrency.DRAFTERS.items()}
        named = high_concurrency.configs(drafters if self.batch > 2 else {})
        named["Suffix and EAGLE-3, 12"] = f"draft=suffix draft={self.eagle} draft_tokens=12"
        named["The planner with EAGLE-3 (goal: 0.97)"] = f"draft={self.eagle}"
        results = [
            self.race(choose_configurations([one], {}, [self.batch]), self.tasks(self.batch))[-1]
            for one in named.values()
        ]
        high_concurrency.report(list(named), results)


PARTS = ("steps", "products", "against_transformers", "host_time", "synthetic", "study")


def main(command_line: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args(command_line)

    config = random_models.TINY if arguments.tiny else random_models.QWEN3_8B
    with tempfile.TemporaryDirectory() as scratch, random_models.random_model(Path(scratch) / "model", config) as model:
        bench = Bench(model, random_models.write_eagle(Path(scratch) / "eagle", config), config, tiny=arguments.tiny)
        bench.engine(draft="none")
        for part in arguments.parts:
            getattr(bench, part)()


if __name__ == "__main__":
    main()
