"""What the benchmarks share: workloads, engines on common weights, and statistics for a noisy machine."""

import json
import platform
import random
import shutil
import statistics
import subprocess
import sys
import threading
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sooner import LLM
from sooner.data import read_records
from sooner.models import decoder

Conversation = list[dict[str, Any]]

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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


def share_weights() -> None:
    """Engines that are compared read the same memory, since where weights land changes their speed by a few percent."""
    load, loaded = decoder.load_stack, {}

    def load_once(stack: Any, checkpoint: Any, backend: Any) -> Any:
        key = (checkpoint.folder, stack.spec, *stack.rows)
        if key not in loaded:
            loaded[key] = load(stack, checkpoint, backend)
        return loaded[key]

    decoder.load_stack = load_once


def describe(llm: LLM) -> str:
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}; {llm.settings.partition(';')[0]}"


def median_with_interval(values: Sequence[float]) -> str:
    """The median, and its 95% bootstrap interval."""
    generator = random.Random(0)
    medians = sorted(statistics.median(generator.choices(values, k=len(values))) for _ in range(2000))
    return f"{statistics.median(values):.3f} [{medians[50]:.3f}, {medians[-51]:.3f}]"


def parse_arm(text: str) -> dict[str, Any]:
    """`draft=none draft=ngram draft_tokens=8` as keywords of LLM."""
    options: dict[str, Any] = {}
    for key, _, value in (word.partition("=") for word in text.split()):
        if key == "draft":
            options.setdefault(key, []).append(value)
        else:
            options[key] = json.loads(value) if value[:1].isdigit() else value
    return options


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
