"""A benchmark's pass through an engine in this process."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from sooner.bench.runs import Run, Sample, digest_of
from sooner.bench.workload import Task
from sooner.chat.entries import Entry
from sooner.chat.prompter import Prompter
from sooner.engine.request import Request
from sooner.errors import RequestError
from sooner.loading.assembly import Assembly

TURN_SECONDS = 0.25
"""Short against a machine's moods, and long against the refilling of its caches."""


@dataclass
class _Flight:
    task: Task
    request: Request
    sent: float
    first_token: float | None = None


class EngineRun(Run):
    """Keeps `concurrency` requests in flight. A fresh engine has empty caches, and a planner that knows nothing."""

    def __init__(self, assembly: Assembly, tasks: Sequence[Task], concurrency: int) -> None:
        super().__init__()
        self.settings = assembly.settings
        self._assembly, self._engine = assembly, assembly.engine
        self._prompter = Prompter(self._engine.tokenizer, self._engine.max_model_len)
        self._concurrency = concurrency
        self._waiting = deque(tasks)
        self._flights: list[_Flight] = []

    def check(self) -> None:
        """Refuses a prompt that the model cannot take, before any time is spent."""
        for task in self._waiting:
            self._prepare(task)

    @property
    def progress(self) -> float | None:
        if not (self._waiting or self._flights):
            return None
        requests = [flight.request for flight in self._flights]
        return len(self.samples) + sum(
            one.stats.output_tokens / (one.max_length - one.stats.prompt_tokens) for one in requests
        )

    def advance(self) -> None:
        started = time.perf_counter() - self.seconds
        end = self.seconds + TURN_SECONDS
        while self.seconds < end and (self._waiting or self._flights):
            while self._waiting and len(self._flights) < self._concurrency:
                task = self._waiting.popleft()
                self._flights.append(_Flight(task, self._prepare(task), self.seconds))
                self._engine.add(self._flights[-1].request)
            self._engine.step()
            self.seconds = time.perf_counter() - started
            self._flights = [flight for flight in self._flights if not self._has_landed(flight)]

    def close(self) -> None:
        self._assembly.close()
        del self._assembly, self._engine

    def _prepare(self, task: Task) -> Request:
        try:
            prepared = Entry(task.prompt, task.params, task.shaping).prepare(self._prompter)
            return self._engine.prepare(prepared.tokens, prepared.params)
        except RequestError as error:
            raise RequestError(f"line {task.line}: {error}") from None

    def _has_landed(self, flight: _Flight) -> bool:
        task, stats, reply = flight.task, flight.request.stats, flight.request.reply
        if flight.first_token is None and stats.output_tokens:
            flight.first_token = self.seconds
        if reply is None:
            return False
        if reply.error or flight.first_token is None:
            raise RequestError(f"line {task.line}: {reply.error}")
        self.samples.append(
            Sample(
                task,
                digest_of(reply.token_ids),
                stats.prompt_tokens,
                stats.cached_tokens,
                stats.output_tokens,
                first_token_seconds=flight.first_token - flight.sent,
                decode_seconds=self.seconds - flight.first_token,
                drafted_tokens=stats.drafted_tokens,
                accepted_tokens=stats.accepted_tokens,
                steps=stats.steps,
            )
        )
        if follow_up := task.after(reply.text):
            self._waiting.appendleft(follow_up)
        return True
