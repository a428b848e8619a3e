"""What the benchmarks share: workloads, comparisons, servers, and statistics for a noisy machine."""

import json
import random
import shutil
import statistics
import subprocess
import sys
import threading
import urllib.request
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sooner import LLM, SamplingParams
from sooner.bench.comparison import Comparison
from sooner.bench.figures import Result, Speedup, summarise
from sooner.bench.workload import Task, make_tasks
from sooner.data import Record, read_records
from sooner.data.framing import Framing
from sooner.engine.engine import Engine
from sooner.loading.assembly import Assembly, assemble
from sooner.options import Options
from sooner.system import hardware

Conversation = list[dict[str, Any]]

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CHAT_CATEGORIES = ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")

_HEROES = ("a lighthouse keeper", "two rival bakers", "a retired astronaut", "a stray dog", "a nervous wizard", "a spy")
_PLACES = ("in a flooded city", "on a night train", "at a village fair", "under the ice", "in 1820", "in a library")
_TURNS = ("a letter arrives late", "nobody can lie", "a map is wrong", "the clocks stop", "an old debt falls due")
_MOODS = ("funny", "sad", "tense", "strange")


def stories(count: int) -> list[Conversation]:
    """Prompts whose answers repeat little."""
    prompts = [
        f"Write a {mood} story about {hero} {place}, in which {turn}."
        for mood in _MOODS
        for hero in _HEROES
        for place in _PLACES
        for turn in _TURNS
    ]
    return [[{"role": "user", "content": prompt}] for prompt in random.Random(0).sample(prompts, count)]


def workload(path: str, count: int, categories: Sequence[str] = ()) -> list[Conversation]:
    """First turns, evenly spread over the file, in a fixed random order."""
    if path == "stories":
        return stories(count)
    wanted = [name for category in categories for name in (CHAT_CATEGORIES if category == "chat" else [category])]
    found = [
        record.messages
        for record in read_records(path)
        if record.messages and (not wanted or record.category in wanted)
    ]
    if count > len(found):
        raise SystemExit(f"{path} has only {len(found)} such prompts, and a repeated one would be drafted from itself")
    return random.Random(0).sample([found[index * len(found) // count] for index in range(count)], count)


def load_engine(model: str, **options: Any) -> Assembly:
    """For benchmarks that look inside it."""
    return assemble(model, Options.from_keywords({"progress": False} | options))


def answer(engine: Engine, prompts: Sequence[Sequence[int]], params: SamplingParams) -> None:
    for prompt in prompts:
        engine.add(engine.prepare(prompt, params))
    while not engine.is_idle:
        engine.step()


def describe(loaded: LLM | Assembly) -> str:
    return f"{hardware.processor_name()}; {loaded.settings.partition(';')[0]}"


def tasks(conversations: Sequence[Conversation], params: SamplingParams, category: str | None = None) -> list[Task]:
    records = [Record(line=line, category=category, messages=one) for line, one in enumerate(conversations, 1)]
    return make_tasks(records, Framing(is_chat=True), params)


def run(comparison: Comparison) -> list[Result]:
    comparison.run()
    results = summarise(comparison.configurations, comparison.finished)
    print(f"{hardware.processor_name()}; {results[0].settings.partition(';')[0]}")
    if different := [
        one.configuration.name
        for one in results
        if one.overall.different_texts and "verifier" not in one.configuration.options
    ]:
        raise SystemExit(f"the text differs with {', '.join(different)}")
    return results


def format_speedup(speedup: Speedup) -> str:
    return f"{speedup.overall:.2f}" + f" [{speedup.low:.2f}, {speedup.high:.2f}]" * (speedup.low < speedup.high)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def median_with_interval(values: Sequence[float]) -> str:
    """The median, and its 95% bootstrap interval."""
    generator = random.Random(0)
    medians = sorted(statistics.median(generator.choices(values, k=len(values))) for _ in range(2000))
    return f"{statistics.median(values):.3f} [{medians[50]:.3f}, {medians[-51]:.3f}]"


@contextmanager
def serving(model: str, *flags: str) -> Iterator[str]:
    """The address of a `sooner serve` process."""
    command = [sys.executable, "-m", "sooner", "serve", model, "--port", "0", "--quiet", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = []
            for line in process.stderr:
                lines.append(line)
                if line.startswith("Serving on "):
                    break
            else:
                raise SystemExit("".join(lines))
            threading.Thread(target=shutil.copyfileobj, args=(process.stderr, sys.stderr), daemon=True).start()
            yield line.split()[-1]
        finally:
            process.terminate()


def post(url: str, body: Any) -> Any:
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return urllib.request.urlopen(urllib.request.Request(url, data, {"Content-Type": "application/json"}), timeout=300)


def events(response: Any) -> Iterator[dict[str, Any]]:
    return (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))
