"""With older packages, and without those that a request does not use. It names a missing one that it does."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from sooner import LLM, SamplingParams
from support.bare import make_bare_python

PROGRAM = """
import contextlib, io, json, sys
from sooner import LLM, SamplingParams, SoonerError, StructuredOutputs
from sooner.cli.main import execute

def error_of(job):
    try:
        job()
    except SoonerError as error:
        return f"{type(error).__name__}: {error}"

def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as errors:
        return execute(arguments), out.getvalue(), errors.getvalue()

model, file, prompts = sys.argv[1:]
llm, messages = LLM(model, kv_cache_gb=0.002), [{"role": "user", "content": "Hi"}]
print(json.dumps({
    "grammar": error_of(lambda: llm.generate("Hi", SamplingParams(structured_outputs=StructuredOutputs(regex="a+")))),
    "tools": error_of(lambda: llm.chat(messages, tools=[{"type": "function", "function": {"name": "f"}}])),
    "gguf": error_of(lambda: LLM(file)),
    "tokens": llm.chat(messages, SamplingParams(temperature=0, max_tokens=8))[0].token_ids,
    "run": command("run", model, "Hi", "--temperature", "0", "--max-tokens", "8", "--json", "--kv-cache-gb", "0.002"),
    "batch": command("run", model, "--input", prompts),
    "misuse": command("run", model, "--no-such-flag"),
    "serve": command("serve", model, "--port", "0"),
    "bench": command("bench", model, prompts),
}))
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    if not (older := os.environ.get("SOONER_OLDER_PACKAGES")):
        pytest.skip("`make test-triton` installs the older packages")
    return make_bare_python(tmp_path_factory.mktemp("environment"), older)


@pytest.fixture(scope="module")
def outcomes(python, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    (file := folder / "model.gguf").write_bytes(b"GGUF\x03" + bytes(19))
    (prompts := folder / "prompts.txt").write_text("Hi\n")
    command = [python, "-c", PROGRAM, model, file, prompts]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def test_the_library_and_the_command_give_the_same_text(outcomes, model):
    with LLM(model, kv_cache_gb=0.002) as llm:
        [reply] = llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(temperature=0, max_tokens=8))
    status, out, _ = outcomes["run"]
    assert (status, json.loads(out)["text"], outcomes["tokens"]) == (0, reply.text, reply.token_ids)


@pytest.mark.parametrize(
    ("case", "error", "package"),
    [("grammar", "RequestError", "llguidance"), ("tools", "RequestError", "pydantic"), ("gguf", "ModelError", "gguf")],
)
def test_a_request_names_the_package_that_it_needs(outcomes, case, error, package):
    assert outcomes[case].startswith(error)
    assert outcomes[case].endswith(f"pip install {package}")


@pytest.mark.parametrize(("case", "package"), [("batch", "pydantic"), ("serve", "fastapi"), ("bench", "pydantic")])
def test_a_command_names_the_package_that_it_needs(outcomes, case, package):
    status, _, errors = outcomes[case]
    [line] = errors.splitlines()
    assert status == 1
    assert f"pip install {package}" in line


def test_misuse_is_one_line(outcomes):
    status, _, errors = outcomes["misuse"]
    assert (status, errors.count("\n")) == (2, 1)


def test_the_report_is_rehearsed_from_end_to_end(python, tmp_path):
    """All but its build, for which the installed modules stand in."""
    command = [python, "-m", "gpu_report", "--rehearse", "--installed", "--seconds", "3000"]
    ended = subprocess.run(command, cwd=Path(__file__).parents[2] / "benchmarks", env=os.environ | {"OUT": tmp_path})
    assert ended.returncode == 0, (tmp_path / "gpu-report.log").read_text()[-4000:]
    records = [json.loads(line) for line in (tmp_path / "gpu-report.jsonl").read_text().splitlines()]
    assert records[0]["figures"]["triton"] == "3.6.0"
    assert [part[0] for part in dict.fromkeys(record["part"] for record in records)][2:] == list("1234")
    passed = [record["case"] for record in records if record["status"] == "passed"]
    for title in ("each operation", "products", "without graphs", "with MTP", "guesses that pass"):
        assert any(title in case for case in passed)
    assert sum(record["case"].endswith("transformers") for record in records) == 3
    assert "goal: 0.8" in (tmp_path / "gpu-report.txt").read_text().partition("## Summary")[2]
