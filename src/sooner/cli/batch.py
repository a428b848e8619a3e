"""Runs a file of prompts, and writes the results as they come."""

from __future__ import annotations

import itertools
import json
import logging
import os
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import TYPE_CHECKING

from sooner.cli import terminal
from sooner.cli.answers import describe_speed
from sooner.cli.asking import Asking, Question
from sooner.cli.results import Results
from sooner.data import Record, read_records
from sooner.data.lines import describe
from sooner.errors import FileError
from sooner.replies import Reply, Stats

if TYPE_CHECKING:
    from sooner.llm import LLM, Job

logger = logging.getLogger("sooner")


class Batch:
    def __init__(self, path: str, output: str | None, *, as_json: bool) -> None:
        """Reads the first entry, so that a missing or empty file is noticed before a model loads."""
        self._path, self._as_json = os.path.expanduser(path), as_json
        records = read_records(path)
        self._records: Iterable[Record] = itertools.chain([next(records)], records)
        self._results = None if output is None else Results(output)
        self._unanswered: dict[int, Question] = {}
        self._read_error: FileError | None = None
        self._has_warned_of_turns = False

    def close(self) -> None:
        if self._results:
            self._results.close()

    def run(self, llm: LLM, asking: Asking, *, quiet: bool, progress: bool) -> bool:
        """Whether every entry succeeded."""
        if self._results and self._results.is_resumed:
            self._check_earlier_results(self._results, asking)
        tally, bar = _Tally(), terminal.progress_bar(progress)
        task = bar.add_task("Answering", total=None if bar.disable else self._count_replies(asking))
        shares_screen = not bar.disable and not self._results and sys.stdout.isatty()
        with bar, closing(llm._generate_numbered(self._jobs(asking, tally), in_order=not self._results)) as replies:
            for place, reply in replies:
                tally.add(reply)
                bar.update(task, completed=tally.total)
                if shares_screen:
                    bar.stop()
                self._write(asking, self._unanswered.pop(place), reply)
                if shares_screen:
                    bar.start()
        if self._read_error:
            raise self._read_error
        if self._results:
            self._results.put_in_order()
        if not quiet:
            terminal.note(tally.describe())
        return not tally.failures

    def _check_earlier_results(self, results: Results, asking: Asking) -> None:
        """All of them, before anything is added."""
        if os.path.isfile(self._path):
            records: Iterable[Record] = read_records(self._path)
        else:  # A pipe can be read only once.
            records = self._records = list(self._records)
        results.check((one.key, asking.digest(one)) for one in asking.questions(records))

    def _jobs(self, asking: Asking, tally: _Tally) -> Iterator[Job]:
        places = itertools.count()
        try:
            for question in asking.questions(self._records):
                if len(question.record.turns or ()) > 1 and not self._has_warned_of_turns:
                    self._has_warned_of_turns, line = True, question.record.line
                    logger.warning("only the first of an entry's 'turns' is answered, as on line %d", line)
                if self._results and self._results.holds(question.key):
                    tally.kept += 1
                else:
                    self._unanswered[next(places)] = question
                    yield question.job
        except FileError as error:  # The entries before the damage are still answered.
            self._read_error = error

    def _count_replies(self, asking: Asking) -> int | None:
        """None for a pipe, which can be read only once."""
        try:
            return sum(1 for _ in asking.questions(read_records(self._path))) if os.path.isfile(self._path) else None
        except FileError:
            return None

    def _write(self, asking: Asking, question: Question, reply: Reply) -> None:
        record = question.record
        if reply.error and not record.error:
            reply.error = f"{describe(self._path)}, line {record.line}: {reply.error}"
        result = {"line": record.line, "id": record.id, "category": record.category} | reply.to_dict()
        if self._results:
            self._results.add(question.key, asking.digest(question), result)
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
