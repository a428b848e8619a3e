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
from typing import TYPE_CHECKING, Any, NamedTuple

from sooner.chat.entries import OPTION_KEYS, Entry
from sooner.chat.prompter import Prompter
from sooner.cli import terminal
from sooner.cli.answers import describe_speed, parsed_field
from sooner.cli.asking import Asking, Question
from sooner.cli.results import FORMAT, Results
from sooner.cli.resuming import Resumption, continued
from sooner.data import Record, read_records
from sooner.data.lines import describe
from sooner.data.record import PROMPT_KEYS
from sooner.data.template import Template, normalise_key
from sooner.errors import FileError, OptionError, RequestError
from sooner.replies import Reply, Stats

if TYPE_CHECKING:
    from sooner.library.orders import Job
    from sooner.llm import LLM

logger = logging.getLogger("sooner")


class _Pending(NamedTuple):
    question: Question
    earlier_length: int = 0
    """Of the answer, cut short, that it is to replace."""


class Batch:
    def __init__(
        self, path: str, records: Iterable[Record], output: str | None, template: Template | None, *, as_json: bool
    ) -> None:
        self._path, self._template, self._as_json = os.path.expanduser(path), template, as_json
        self._records = records
        self._results = None if output is None else Results(output)
        self._pending: dict[int, _Pending] = {}
        self._read_error: FileError | None = None
        self._has_warned_of_turns = False
        self._named_options: set[str] = set()

    def close(self) -> None:
        if self._results:
            self._results.close()

    def run(self, llm: LLM, asking: Asking, *, quiet: bool, progress: bool) -> bool:
        """Whether every entry succeeded."""
        resumption = Resumption(self._results, asking) if self._results and self._results.is_resumed else None
        if resumption:
            resumption.check(asking.questions(self._all_records()))
        tally, bar = _Tally(), terminal.progress_bar(progress)
        task = bar.add_task("Answering", total=None if bar.disable else self._count_replies(asking))
        shares_screen = not bar.disable and not self._results and sys.stdout.isatty()
        jobs = self._jobs(llm, asking, resumption, tally)
        with bar, closing(llm.generate_numbered(jobs, in_order=not self._results)) as replies:
            for place, reply in replies:
                tally.add(reply)
                bar.update(task, completed=tally.total)
                if shares_screen:
                    bar.stop()
                self._write(asking, self._pending.pop(place), reply)
                if shares_screen:
                    bar.start()
        if self._read_error:
            raise self._read_error
        if self._results:
            self._results.put_in_order()
        if not quiet:
            terminal.note(tally.describe(can_resume=self._results is not None))
        return not tally.failures

    def _all_records(self) -> Iterable[Record]:
        if os.path.isfile(self._path):
            return read_records(self._path, self._template)
        self._records = list(self._records)  # A pipe can be read only once.
        return self._records

    def _jobs(self, llm: LLM, asking: Asking, resumption: Resumption | None, tally: _Tally) -> Iterator[Job]:
        max_model_len = llm.max_model_len
        prompter, places = Prompter(llm.tokenizer, max_model_len), itertools.count()
        try:
            for question in asking.questions(self._records):
                self._warn_of_turns(question.record)
                self._warn_of_options(question.record)
                entry: Entry | str | None = question.entry
                earlier = resumption.earlier(question, self._labels(question.record)) if resumption else None
                if earlier and isinstance(entry, Entry) and not (entry := continued(entry, earlier, max_model_len)):
                    tally.keep(earlier["finish_reason"])
                    continue
                job = _prepare(entry, prompter) if isinstance(entry, Entry) else Reply(error=entry)
                self._pending[next(places)] = _Pending(question, len(earlier["token_ids"]) if earlier else 0)
                yield job
        except FileError as error:  # The entries before the damage are still answered.
            self._read_error = error

    def _warn_of_turns(self, record: Record) -> None:
        if len(record.turns or ()) > 1 and not self._has_warned_of_turns:
            self._has_warned_of_turns = True
            logger.warning("only the first of an entry's 'turns' is answered, as on line %d", record.line)

    def _warn_of_options(self, record: Record) -> None:
        """A template takes any table, where a plain word such as "temperature" may well name data."""
        keys = (OPTION_KEYS | {"system"}).intersection(record.options) if self._template else ()
        for key in sorted({key for key in keys if "_" not in key} - self._named_options):
            self._named_options.add(key)
            logger.warning("the column %r is read as an option; if it is data, rename it", key)

    def _count_replies(self, asking: Asking) -> int | None:
        """None for a pipe, which can be read only once."""
        try:
            return sum(1 for _ in asking.questions(self._all_records())) if os.path.isfile(self._path) else None
        except FileError:
            return None

    def _labels(self, record: Record) -> dict[str, Any]:
        used = self._template.names if self._template else ()
        spent = OPTION_KEYS.union(("id", "category", "system", "system_prompt"), () if used else PROMPT_KEYS)
        columns = {key: value for key, value in record.columns.items() if normalise_key(key) not in spent - set(used)}
        custom_id = {"custom_id": columns.pop("custom_id")} if "custom_id" in columns else {}
        return {"line": record.line, "id": record.id, "category": record.category, **custom_id, "columns": columns}

    def _write(self, asking: Asking, pending: _Pending, reply: Reply) -> None:
        key, record, entry = pending.question
        if reply.error and not record.error:
            reply.error = f"{describe(self._path)}, line {record.line}: {reply.error}"
        result = self._labels(record) | reply.to_dict()
        if isinstance(entry, Entry) and not reply.error:
            _shape_answer(result, entry, reply)
        if not self._results:
            if self._as_json:
                terminal.write(json.dumps(result) + "\n")
            elif not reply.error:
                title = f"line {record.line}" if record.id is None else record.id
                terminal.write(terminal.neutralise(f"==> {title} <==\n{result['text']}\n\n", sys.stdout))
        elif not pending.earlier_length or (not reply.error and _gains(reply, pending.earlier_length)):
            request, most = (
                ("", None) if isinstance(entry, str) else (asking.digest(record, entry), entry.params.max_tokens)
            )
            self._results.add(key, {"format": FORMAT, "request": request, "max_tokens": most} | result)
        if reply.error:
            terminal.report_error(reply.error)


def _prepare(entry: Entry, prompter: Prompter) -> Job:
    try:
        prepared = entry.prepare(prompter)
    except (OptionError, RequestError) as error:
        return Reply(error=str(error))
    return prepared.tokens, prepared.params


def _gains(reply: Reply, earlier_length: int) -> bool:
    """The model's own limit, which applies where none is given, may be lower than the earlier one."""
    return reply.finish_reason != "length" or len(reply.token_ids) >= earlier_length


def _shape_answer(result: dict[str, Any], entry: Entry, reply: Reply) -> None:
    """As the server would give it."""
    if reply.reasoning and not entry.shaping.get("include_reasoning", True):
        result["text"] = reply.content
        del result["reasoning"]
    if reply.tool_calls and reply.finish_reason == "stop":
        result["finish_reason"] = "tool_calls"
    result |= parsed_field(entry.params, reply.content, reply.finish_reason)


class _Tally:
    def __init__(self) -> None:
        self.failures = self._kept = self._answers = self._cut_short = 0
        self._accepted_by: Counter[str] = Counter()
        self._stats = Stats(accepted_by=self._accepted_by)
        self._started = time.perf_counter()

    @property
    def total(self) -> int:
        return self._answers + self.failures + self._kept

    def keep(self, finish_reason: str) -> None:
        self._kept += 1
        self._cut_short += finish_reason == "length"

    def add(self, reply: Reply) -> None:
        if reply.error:
            self.failures += 1
            return
        self._answers += 1
        self._cut_short += reply.finish_reason == "length"
        self._accepted_by.update(reply.stats.accepted_by)
        self._stats.output_tokens += reply.stats.output_tokens
        self._stats.steps += reply.stats.steps
        self._stats.drafted_tokens += reply.stats.drafted_tokens

    def describe(self, *, can_resume: bool) -> str:
        stats = self._stats
        per_second = stats.output_tokens / (time.perf_counter() - self._started)
        per_step = (stats.output_tokens - self._answers) / stats.steps if stats.steps else 1.0
        failed = f", {self.failures:,} failed" if self.failures else ""
        kept = f", {self._kept:,} kept from before" if self._kept else ""
        line = f"{self._answers:,} answered{failed}{kept}; {describe_speed(stats, per_second, per_step)}"
        if not self._cut_short:
            return line
        remedy = "; a rerun with a higher --max-tokens redoes only those" if can_resume else ""
        return f"{line}; {self._cut_short:,} cut short by --max-tokens or the context's end{remedy}"
