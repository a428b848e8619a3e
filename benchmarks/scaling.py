"""Time and memory at ten times the usual prompt, answer, batch and draft store. Each size has a process of its own."""

import argparse
import multiprocessing
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

import harness

from sooner import SamplingParams
from sooner.drafters.store import DraftStore
from sooner.drafters.suffix import SuffixDrafter

USUAL = {"Prompt, tokens": 400, "Answer, tokens": 200, "Batch, requests": 32, "Draft store, tokens": 200_000}
# Each of these looks back over the text, and so could make a step's cost grow with it.
OPTIONS = {"seed": 1, "ignore_eos": True, "repetition_penalty": 1.1, "stop": ["\0\0"], "logprobs": 1}


def tokens(count: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(100, 40_000), k=count)


def megabytes(field: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


def measure(model: str, job: str, size: int) -> tuple[float, float, float]:
    """Seconds in all, seconds outside the model's passes, and the peak of added memory."""
    with closing(harness.load_engine(model, weights="int8")) as loaded, tempfile.TemporaryDirectory() as folder:
        engine = loaded.engine
        harness.answer(engine, [tokens(20, seed=-1)], SamplingParams(max_tokens=20, **OPTIONS))
        passes, forward = [], engine.model.forward

        def timed(segments: list) -> object:
            started = time.perf_counter()
            logits = forward(segments)
            passes.append(time.perf_counter() - started)
            return logits

        engine.model.forward = timed
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before, started = megabytes("VmRSS"), time.perf_counter()
        if job.startswith("Prompt"):
            harness.answer(engine, [tokens(size)], SamplingParams(max_tokens=1, **OPTIONS))
        elif job.startswith("Answer"):
            harness.answer(
                engine, [engine.tokenizer.encode("Once upon a time")], SamplingParams(max_tokens=size, **OPTIONS)
            )
        elif job.startswith("Batch"):
            harness.answer(engine, [tokens(16, seed) for seed in range(size)], SamplingParams(max_tokens=16, **OPTIONS))
        else:
            fill_save_and_open(folder, size)
        seconds = time.perf_counter() - started
        return seconds, seconds - sum(passes), megabytes("VmHWM") - before


def fill_save_and_open(folder: str, size: int) -> None:
    store, drafter = DraftStore(folder, "any"), SuffixDrafter()
    store.load([drafter])
    drafter.preload(tokens(200, seed) for seed in range(size // 200))
    store.save()
    store.load([reopened := SuffixDrafter()])
    assert len(reopened.export_state()["tokens"]) == size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=harness.SMALL)
    model, rows = parser.parse_args().model, []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        for job, size in USUAL.items():
            small, large = (fresh.submit(measure, model, job, count).result() for count in (size, 10 * size))
            cells = [f"{one:.3g}; {ten:.3g} ({ten / one:.1f}×)" for one, ten in zip(small, large, strict=True)]
            rows.append([f"{job}: {size:,}; {10 * size:,}", *cells])
    harness.print_table(["", "Seconds", "Outside the model's passes", "Added memory, MB"], rows)


if __name__ == "__main__":
    main()
