import io
import json
import shutil
import sys
from typing import NamedTuple

import pytest

from sooner import LLM
from sooner.cli.main import execute


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def objects(self):
        return [json.loads(line) for line in self.out.splitlines()]

    def assert_refused(self, *phrases):
        assert self.status in (1, 2)
        assert self.out == ""
        [line] = self.err.splitlines()
        assert line.startswith("error: ")
        assert "; " in line or " must be " in line, "it names the remedy"
        for phrase in phrases:
            assert phrase in line


@pytest.fixture
def own_model(model, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(model, tmp_path / "own-model")


@pytest.fixture(scope="session")
def llm(model):
    """What the command line is compared with."""
    with LLM(model, threads=1, draft="none") as llm:
        yield llm


@pytest.fixture
def sooner(capsys, monkeypatch):
    def invoke(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        return Result(execute([str(argument) for argument in arguments]), *capsys.readouterr())

    return invoke


@pytest.fixture
def run(sooner, model):
    """`sooner run` with short answers. Later flags override these."""

    def invoke(*arguments, model=model, **options):
        return sooner("run", model, "--threads", 1, "--max-tokens", 24, *arguments, **options)

    return invoke
