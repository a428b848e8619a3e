"""Runs a file of prompts, and writes each result as soon as it and those before it are done."""

from __future__ import annotations

import itertools
import json
import logging
import os
import sys
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING

from sooner.cli import terminal
from sooner.cli.answers import describe_speed
from sooner.data import Record, read_records
from sooner.data.lines import describe
from sooner.data.prompts import Framing, own_params
from sooner.errors import FileError, OptionError
from sooner.replies import Reply, Stats
from sooner.sampling.params import SamplingParams

if TYPE_CHECKING:
    from sooner.llm import LLM, Job

logger = logging.getLogger("sooner")


class Batch:
    def __init__(self, path: str) -> None:
        """Reads the first entry, so that a missing or empty file is noticed before a model loads."""
        self._path = os.path.expanduser(path)
        records = read_records(path)
        self._records = itertools.chain([next(records)], records)
        self._unanswered: deque[Record] = deque()
        self._read_error: FileError | None = None
        self._has_warned_of_turns = False

    def run(
        self, llm: LLM, params: SamplingParams, framing: Framing, *, as_json: bool, quiet: bool, progress: bool
    ) -> bool:
        """Whether every entry succeeded."""
        tally = _Tally()
        bar = terminal.progress_bar(progress)
        bar.add_task("Answering", total=None if bar.disable else self._count_entries())
        with bar, closing(llm.generate_each(self._jobs(params, framing))) as replies:
            for reply in replies:
                record = self._unanswered.popleft()
                if reply.error and not record.error:
                    reply.error = f"{describe(self._path)}, line {record.line}: {reply.error}"
                tally.add(reply)
                bar.advance(bar.task_ids[0], not self._unanswered or self._unanswered[0] is not record)
                shares_screen = not bar.disable and sys.stdout.isatty()
                if shares_screen:
                    bar.stop()
                _write_result(record, reply, as_json)
                if shares_screen:
                    bar.start()
        if self._read_error:
            raise self._read_error
        if not quiet:
            terminal.note(tally.describe())
        return not tally.failures

    def _jobs(self, params: SamplingParams, framing: Framing) -> Iterator[Job]:
        try:
            for record in self._records:
                job = _job(record, params, framing)
                self._unanswered += [record] * (1 if isinstance(job, Reply) else (job[1] or params).n)
                if len(record.turns or ()) > 1 and not self._has_warned_of_turns:
                    self._has_warned_of_turns = True
                    logger.warning("only the first of an entry's 'turns' is answered, as on line %d", record.line)
                yield job
        except FileError as error:  # The entries before the damage are still answered.
            self._read_error = error

    def _count_entries(self) -> int | None:
        """None for a pipe, which can be read only once."""
        try:
            return sum(1 for _ in read_records(self._path)) if os.path.isfile(self._path) else None
        except FileError:
            return None


def _job(record: Record, params: SamplingParams, framing: Framing) -> Job:
    if record.error:
        return Reply(error=record.error)
    try:
        return framing.frame_record(record), own_params(record, params)
    except OptionError as error:
        return Reply(error=str(error))


def _write_result(record: Record, reply: Reply, as_json: bool) -> None:
    if as_json:
        labels = {"line": record.line, "id": record.id, "category": record.category}
        terminal.write(json.dumps(labels | reply.to_dict()) + "\n")
    elif not reply.error:
        title = f"line {record.line}" if record.id is None else record.id
        terminal.write(terminal.neutralise(f"==> {title} <==\n{reply.text}\n\n", sys.stdout))
    if reply.error:
        terminal.report_error(reply.error)


class _Tally:
    def __init__(self) -> None:
        self.failures = 0
        self._answers = 0
        self._accepted_by: Counter[str] = Counter()
        self._stats = Stats(accepted_by=self._accepted_by)
        self._started = time.perf_counter()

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
        return f"{self._answers:,} answered{failed}; {describe_speed(stats, per_second, per_step)}"
