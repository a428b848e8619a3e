"""Writes each result as it comes: to the terminal, to a readable file and to JSON lines."""

import json
import math
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from gpu_report.results import Result

FORMAT = 1
_FAULTS_SHOWN, _SHOWN_CHARACTERS = 12, 240


class Report(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        folder.mkdir(parents=True, exist_ok=True)
        self._text, self._lines, self.log = (
            self.enter_context((folder / f"gpu-report.{suffix}").open("w", buffering=1))
            for suffix in ("txt", "jsonl", "log")
        )
        """The log takes what the child processes print, such as tracebacks."""
        self._started, self._part = time.monotonic(), ""
        self._records: list[dict[str, Any]] = []

    def begin(self, part: str) -> None:
        self._part = part
        self._write(f"\n## {part}")

    def add(self, case: str, result: Result) -> None:
        seconds = round(time.monotonic() - self._started, 1)
        record = {"format": FORMAT, "seconds": seconds, "part": self._part, "case": case, **result._asdict()}
        self._records.append(record)
        print(json.dumps(record | {"figures": _without_nan(result.figures)}), file=self._lines)
        self._write(f"{seconds:4.0f} s  {_line(record)}")

    def summarise(self) -> bool:
        """Whether everything ran, and no check failed. A goal that was missed is no failure."""
        self._write(f"\n## Summary, after {time.monotonic() - self._started:.0f} s")
        for part in dict.fromkeys(record["part"] for record in self._records):
            counts = Counter(record["status"] for record in self._records if record["part"] == part)
            self._write(f"{part}: {', '.join(f'{count} {status}' for status, count in sorted(counts.items()))}")
        goals = [record for record in self._records if record["status"] in ("met", "missed")]
        faults = [record for status in ("failed", "skipped") for record in self._records if record["status"] == status]
        for record in goals + faults[:_FAULTS_SHOWN]:
            self._write(_line(record)[:_SHOWN_CHARACTERS])
        self._write(f"{len(faults)} failed or did not run. All results are in {self._text.name}")
        return not faults

    def _write(self, line: str) -> None:
        print(line, flush=True)
        print(line, file=self._text)


def _line(record: dict[str, Any]) -> str:
    status = record["status"].upper() if record["status"] in ("failed", "skipped", "missed") else record["status"]
    return f"{status:8}  {record['case']}: {record['text']}"


def _without_nan(value: Any) -> Any:
    """JSON has none."""
    if isinstance(value, dict):
        return {name: _without_nan(one) for name, one in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
