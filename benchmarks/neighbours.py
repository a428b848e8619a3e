"""What a costly request does to another client: a short chat's time beside it, and beside an ordinary request.

Each case starts two servers, one for either neighbour, and they take turns in each round. Chats follow one another
for as long as the neighbour lasts. Memory is the peak of a server and its children, above that after a first chat.
The KV pool is counted apart: it is reserved at the start, and any traffic fills it in time. The benchmark fails if the
chats take over twice as long, or if the other memory grows by 200 MB.
"""

import argparse
import itertools
import json
import os
import re
import secrets
import selectors
import socket
import statistics
import threading
import time
import urllib.parse
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import harness

from sooner.server.settings import MAX_REQUEST_LOGPROBS

Body = dict[str, Any]

ALLOWED_RATIO, ALLOWED_MB = 2.0, 200
HEAD_START_SECONDS = 0.3
KV_CACHE_GB = 8
"""Far more than any other mapping, by which the pool is recognised."""
CHAT = {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 16, "ignore_eos": True}


class Case(NamedTuple):
    costly: list[Body]
    ordinary: Body
    has_keys: bool = True
    runs_to_its_end: bool = False


def cases(prompt_tokens: int) -> dict[str, Case]:
    def zeros(count: int) -> Body:
        fields = {"a": {"type": "boolean"}, "b": {"type": "array", "items": {"const": 0}, "minItems": count}}
        schema = {"type": "object", "properties": fields, "required": ["a", "b"]}
        return {"prompt": "JSON:", "max_tokens": 100, "structured_outputs": {"json": schema}}

    def letters(rule: str) -> Body:
        grammar = f"root ::= e\ne ::= {rule}"
        return {"prompt": "Words:", "min_tokens": 200, "max_tokens": 200, "structured_outputs": {"grammar": grammar}}

    document = {"prompt": [1000 + 7 * place % 9000 for place in range(prompt_tokens)], "max_tokens": 1}
    scored = document | {"echo": True, "logprobs": 20}
    most = min(MAX_REQUEST_LOGPROBS // (21 * prompt_tokens + 21), 128)
    story = {"prompt": "Once upon a time, in a village by the sea,", "max_tokens": 600, "ignore_eos": True}
    return {
        "min-items": Case([zeros(7000)], zeros(50)),
        "ambiguous": Case([letters('e e | e " " e | [a-z]')], letters("[a-z] [a-z ]*")),
        "echo-128": Case([scored | {"n": 128}], document, runs_to_its_end=True),
        "echo-largest": Case([scored | {"n": most}], document, runs_to_its_end=True),
        "n-128": Case([story | {"n": 128}], story),
        "n-128-no-keys": Case([story | {"n": 128}], story, has_keys=False),
        "full-batch": Case([story] * 100, story),
        "full-queue": Case([story | {"n": 128}] * 10 + [story] * 200, story),
    }


def family(pid: int) -> set[int]:
    """The process and all its descendants."""
    found = {pid}
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            found.update(*(family(int(child)) for child in listing.read_text().split()))
    return found


def resident_mb(pid: int) -> tuple[float, float]:
    """Outside the KV pool, and in it. Pages that forks share count once, and mapped files do not."""
    kilobytes = 0
    for member in family(pid):
        with suppress(OSError, IndexError):
            kilobytes += int(Path(f"/proc/{member}/smaps_rollup").read_text().partition("Pss_Anon:")[2].split()[0])
    mappings = re.findall(r"^Size: +(\d+).*?^Anonymous: +(\d+)", Path(f"/proc/{pid}/smaps").read_text(), re.S | re.M)
    pool = sum(
        int(held) for size, held in mappings if 0 <= int(size) * 1024 - KV_CACHE_GB * 0.99e9 < 0.02e9 * KV_CACHE_GB
    )
    return (kilobytes - pool) * 1024 / 1e6, pool * 1024 / 1e6


class Configuration:
    """A server, and what has been measured on it."""

    def __init__(self, url: str, pid: int, bodies: Sequence[Body]) -> None:
        self._url, self._pid, self._bodies = url, pid, bodies
        self._chat()
        self._idle_mb = self._peak_mb = resident_mb(pid)
        self.rounds: list[list[float]] = []
        self.statuses: set[str] = set()

    @property
    def growth_mb(self) -> list[float]:
        return [peak - idle for peak, idle in zip(self._peak_mb, self._idle_mb, strict=True)]

    def run_round(self, seconds: float) -> None:
        with self._neighbour() as neighbour:
            time.sleep(HEAD_START_SECONDS)
            deadline, times = time.perf_counter() + seconds, [self._chat()]
            while neighbour.is_alive() and time.perf_counter() < deadline:
                times.append(self._chat())
        self.rounds.append(times)
        while self._is_busy():
            time.sleep(0.1)

    @contextmanager
    def _neighbour(self) -> Iterator[threading.Thread]:
        """Its thread ends once all its requests are answered. It hangs up on those that are not."""
        address, stop = urllib.parse.urlsplit(self._url), threading.Event()
        with ExitStack() as connections, selectors.DefaultSelector() as selector:
            for body in self._bodies:
                client = connections.enter_context(socket.create_connection((address.hostname, address.port)))
                data = json.dumps(body | {"seed": len(self.rounds), "cache_salt": secrets.token_hex()}).encode()
                client.sendall(
                    b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer neighbour\r\n"
                    b"Connection: close\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
                    % (len(data), data)
                )
                selector.register(client, selectors.EVENT_READ)
            thread = threading.Thread(target=self._watch, args=(selector, stop))
            thread.start()
            try:
                yield thread
            finally:
                stop.set()
                thread.join()

    def _watch(self, selector: selectors.BaseSelector, stop: threading.Event) -> None:
        looks = itertools.count()
        while selector.get_map() and not stop.wait(0.05):
            if next(looks) % 5 == 0:  # Reading the mappings takes a core for a while.
                self._peak_mb = tuple(map(max, self._peak_mb, resident_mb(self._pid)))
            for key, _ in selector.select(0):
                if not (data := key.fileobj.recv(2**22)):
                    selector.unregister(key.fileobj)
                elif data.startswith(b"HTTP/1.1 "):
                    self.statuses.add(data[9:12].decode())

    def _chat(self) -> float:
        started = time.perf_counter()
        self._fetch("/v1/chat/completions", CHAT | {"seed": 1, "cache_salt": secrets.token_hex()})
        return time.perf_counter() - started

    def _is_busy(self) -> bool:
        gauges = [line for line in self._fetch("/metrics").splitlines() if line.startswith(b"vllm:num_requests_")]
        return any(float(line.split()[-1]) for line in gauges)

    def _fetch(self, path: str, body: Body | None = None) -> bytes:
        headers = {"Content-Type": "application/json", "Authorization": "Bearer chat"}
        request = urllib.request.Request(self._url + path, body and json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=600) as response:
            return response.read()


def compare(case: Case, arguments: argparse.Namespace) -> list[Configuration]:
    """The ordinary configuration, then the costly one."""
    flags = ["--weights", arguments.weights, *["--api-key", "chat", "--api-key", "neighbour"] * case.has_keys]
    flags += ["--kv-cache-gb", str(KV_CACHE_GB)]
    flags += ["--threads", arguments.threads] if arguments.threads else []
    with ExitStack() as servers:
        configurations = []
        for bodies in ([case.ordinary], case.costly):
            earlier = family(os.getpid())
            url = servers.enter_context(harness.serving(arguments.model, *flags))
            pid = max(family(os.getpid()) - earlier, key=lambda one: len(family(one)))
            configurations.append(Configuration(url, pid, bodies))
        for number in range(arguments.rounds):
            for configuration in reversed(configurations) if number % 2 else configurations:
                configuration.run_round(float("inf") if case.runs_to_its_end else arguments.seconds)
    return configurations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=harness.SMALL)
    parser.add_argument("--cases", nargs="+", choices=cases(1), default=list(cases(1)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=8, help="after which a neighbour that writes hangs up")
    parser.add_argument("--prompt-tokens", type=int, default=4000, help="of the echoed prompt")
    parser.add_argument("--weights", default="int4")
    parser.add_argument("--threads")
    arguments = parser.parse_args()

    missed = []

    def row(name: str) -> list[str]:
        _, costly = configurations = compare(cases(arguments.prompt_tokens)[name], arguments)
        means = [[statistics.mean(times) for times in configuration.rounds] for configuration in configurations]
        ratios = [beside_costly / beside_ordinary for beside_ordinary, beside_costly in zip(*means, strict=True)]
        if statistics.median(ratios) > ALLOWED_RATIO or costly.growth_mb[0] > ALLOWED_MB:
            missed.append(name)
        return [
            name,
            ", ".join(sorted(costly.statuses)) or "unfinished",
            " / ".join(f"{statistics.median(seconds):.2f}" for seconds in means),
            harness.median_with_interval(ratios),
            " / ".join(f"{max(map(max, configuration.rounds)):.2f}" for configuration in configurations),
            *(" / ".join(f"{one.growth_mb[part]:.0f}" for one in configurations) for part in range(2)),
        ]

    print("Pairs are: beside the ordinary request / beside the costly one.")
    headings = ["Case", "Its status", "A chat, s", "Ratio", "Slowest chat, s", "Memory up, MB", "KV pool in use, MB"]
    harness.print_table(headings, map(row, arguments.cases))
    if missed:
        raise SystemExit(f"beyond the goal: {', '.join(missed)}")


if __name__ == "__main__":
    main()
