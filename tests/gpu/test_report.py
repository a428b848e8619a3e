"""The report goes on past every kind of failure, and its comparisons can fail. test_bare_machine.py rehearses it."""

import asyncio
import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from gpu_report.guessers import first_difference
from gpu_report.lockstep import Lockstep
from gpu_report.report import Report
from gpu_report.supervisor import Part, run_part

from sooner import Reply
from sooner.backends.base import KvSpec, Segment
from sooner.backends.eager import EagerOps

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(str(ROOT / folder) for folder in ("benchmarks", "tests")))

    def run(module, seconds, patience, only=""):
        with Report(tmp_path) as report:
            asyncio.run(run_part(Part(module, "Trials", 1, patience), 1, seconds, only, report))
            assert not report.summarise()
        lines = (tmp_path / "gpu-report.jsonl").read_text().splitlines()
        return [json.loads(line, parse_constant=pytest.fail) for line in lines]

    return run


def test_it_goes_on_after_an_error_a_crash_a_hang_and_a_fault(run, tmp_path):
    records = run("support.report_cases", seconds=120, patience=5)
    assert [record["status"] for record in records] == ["measured", *["failed", "passed"] * 4]
    causes = ["ValueError: no good", "status -9", "no result within", "illegal memory access"]
    assert all(cause in record["text"] for cause, record in zip(causes, records[1::2], strict=True))
    processes = [record["figures"]["process"] for record in records[::2]]
    assert [processes.index(process) for process in processes] == [0, 0, 2, 3, 4]
    assert "in hang" in (tmp_path / "gpu-report.log").read_text()
    assert "4 failed or did not run" in (tmp_path / "gpu-report.txt").read_text().splitlines()[-1]


def test_what_the_deadline_cuts_off_is_named(run):
    records = run("support.report_cases", seconds=4, patience=100, only="hangs")
    assert [(one["case"], one["status"]) for one in records] == [
        ("Trial, hangs", "skipped"),
        ("Trial, after one that hangs", "skipped"),
    ]


def test_a_part_that_cannot_start_fails_once(run):
    assert [record["status"] for record in run("no.such_module", seconds=60, patience=60)] == ["failed"]


def test_a_wrong_operation_is_named_alone(backend, monkeypatch):
    monkeypatch.setattr(EagerOps, "scale", lambda self, x, factor: x * factor * 1.1)
    lockstep = Lockstep(backend)
    for one in (lockstep.ours, lockstep.theirs):
        store = one.kv_store([KvSpec(1, 1, 16, torch.float32)])
        forward = one.compile(lambda ops: [ops.cap(ops.scale(ops.input(8), 2.0), 50.0)], store)
        store.allocate(1)
        forward([Segment.chain([0], 0, [0, 0], 0)], torch.ones(2, 8))
    assert lockstep.verdict()[:2] == ("failed", "scale is 9.09% off")


def test_another_token_or_logprob_is_found():
    reply = Reply(token_ids=[1, 2], logprobs=[{1: -0.5}, {2: -0.25}])
    assert first_difference([reply], [replace(reply)]) is None
    assert "token_ids from token 1" in first_difference([reply], [replace(reply, token_ids=[1, 3])])
    assert "logprobs from token 0" in first_difference([reply], [replace(reply, logprobs=[{1: -0.4}, {2: -0.25}])])
