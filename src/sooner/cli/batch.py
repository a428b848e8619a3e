"""Runs a file of prompts, and writes the results as they come."""

from __future__ import annotations

import hashlib
import itertools
import json
import logging
import os
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from sooner.cli import terminal
from sooner.cli.answers import describe_speed
from sooner.cli.results import Results
from sooner.data import Record, read_records
from sooner.data.lines import describe
from sooner.data.prompts import Framing, own_params
from sooner.errors import FileError, OptionError
from sooner.replies import Reply, Stats
from sooner.sampling.params import SamplingParams

if TYPE_CHECKING:
    from sooner.llm import LLM, Job

logger = logging.getLogger("sooner")

_DEFAULTS = vars(SamplingParams())


@dataclass(frozen=True)
class Asking:
    """What makes an entry into requests."""

    model: str
    params: SamplingParams
    framing: Framing
    seed: int | None

    def jobs(self, record: Record, number: int) -> list[Job]:
        """One for each reply. Seeds follow the first reply's `number`, so that a resumed run gives the same text."""
        if record.error:
            return [Reply(error=record.error) for _ in range(self.params.n)]
        try:
            prompt, params = self.framing.frame_record(record), own_params(record, self.params)
        except OptionError as error:
            return [Reply(error=str(error)) for _ in range(self.params.n)]
        if params.seed is None and self.seed is not None:
            params = replace(params, seed=random.Random(f"{self.seed} {number}").getrandbits(52))  # It fits JSON.
        return [(prompt, one) for one in params.split()]

    def digest(self, job: Job) -> str:
        """Defaults are left out, so that an option of a later release changes nothing."""
        if isinstance(job, Reply):
            return ""
        options = sorted((name, value) for name, value in vars(job[1]).items() if value != _DEFAULTS[name])
        return hashlib.sha256(ascii((Path(self.model).name, job[0], options)).encode()).hexdigest()[:16]


class _Asked(NamedTuple):
    number: int
    record: Record
    digest: str


class Batch:
    def __init__(self, path: str, output: str | None, *, as_json: bool) -> None:
        """Reads the first entry, so that a missing or empty file is noticed before a model loads."""
        self._path, self._as_json = os.path.expanduser(path), as_json
        records = read_records(path)
        self._records = itertools.chain([next(records)], records)
        self._results = None if output is None else Results(output)
        self._unanswered: dict[int, _Asked] = {}
        self._read_error: FileError | None = None
        self._has_warned_of_turns = False

    def close(self) -> None:
        if self._results:
            self._results.close()

    def run(self, llm: LLM, asking: Asking, *, quiet: bool, progress: bool) -> bool:
        """Whether every entry succeeded."""
        tally, bar = _Tally(), terminal.progress_bar(progress)
        task = bar.add_task("Answering", total=None if bar.disable else self._count_replies(asking))
        shares_screen = not bar.disable and not self._results and sys.stdout.isatty()
        with bar, closing(llm._generate_numbered(self._jobs(asking, tally), in_order=not self._results)) as replies:
            for place, reply in replies:
                tally.add(reply)
                bar.update(task, completed=tally.total)
                if shares_screen:
                    bar.stop()
                self._write(self._unanswered.pop(place), reply)
                if shares_screen:
                    bar.start()
        if self._read_error:
            raise self._read_error
        if self._results:
            self._results.put_in_order()
        if not quiet:
            terminal.note(tally.describe())
        return not tally.failures

    def _jobs(self, asking: Asking, tally: _Tally) -> Iterator[Job]:
        number, places = 1, itertools.count()
        try:
            for record in self._records:
                if len(record.turns or ()) > 1 and not self._has_warned_of_turns:
                    self._has_warned_of_turns = True
                    logger.warning("only the first of an entry's 'turns' is answered, as on line %d", record.line)
                for job in asking.jobs(record, number):
                    asked, number = _Asked(number, record, asking.digest(job) if self._results else ""), number + 1
                    if self._results and self._results.holds(asked.number, asked.digest):
                        tally.kept += 1
                    else:
                        self._unanswered[next(places)] = asked
                        yield job
        except FileError as error:  # The entries before the damage are still answered.
            self._read_error = error

    def _count_replies(self, asking: Asking) -> int | None:
        """None for a pipe, which can be read only once."""
        try:
            records = read_records(self._path)
            return sum(len(asking.jobs(record, 0)) for record in records) if os.path.isfile(self._path) else None
        except FileError:
            return None

    def _write(self, asked: _Asked, reply: Reply) -> None:
        record = asked.record
        if reply.error and not record.error:
            reply.error = f"{describe(self._path)}, line {record.line}: {reply.error}"
        result = {"line": record.line, "id": record.id, "category": record.category} | reply.to_dict()
        if self._results:
            self._results.add(asked.number, asked.digest, result)
        elif self._as_json:
            terminal.write(json.dumps(result) + "\n")
        elif not reply.error:
            title = f"line {record.line}" if record.id is None else record.id
            terminal.write(terminal.neutralise(f"==> {title} <==\n{reply.text}\n\n", sys.stdout))
        if reply.error:
            terminal.report_error(reply.error)


class _Tally:
    def __init__(self) -> None:
        self.failures = self.kept = self._answers = 0
        self._accepted_by: Counter[str] = Counter()
        self._stats = Stats(accepted_by=self._accepted_by)
        self._started = time.perf_counter()

    @property
    def total(self) -> int:
        return self._answers + self.failures + self.kept

    def add(self, reply: Reply) -> None:
        if reply.error:
            self.failures += 1
            return
        self._answers += 1
        self._accepted_by.update(reply.stats.accepted_by)
        self._stats.output_tokens += reply.stats.output_tokens
        self._stats.steps += reply.stats.steps
        self._stats.drafted_tokens += reply.stats.drafted_tokens

    def describe(self) -> str:
        stats = self._stats
        per_second = stats.output_tokens / (time.perf_counter() - self._started)
        per_step = (stats.output_tokens - self._answers) / stats.steps if stats.steps else 1.0
        failed = f", {self.failures:,} failed" if self.failures else ""
        kept = f", {self.kept:,} kept from before" if self.kept else ""
        return f"{self._answers:,} answered{failed}{kept}; {describe_speed(stats, per_second, per_step)}"
