"""`sooner run --input --output`."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from sooner.cli.results import Results
from sooner.engine.engine import Engine
from sooner.weights.safetensors_checkpoint import SafetensorsCheckpoint
from support.tiny import save_tiny_model

ENTRIES = [{"prompt": "a", "max_tokens": count} for count in (20, 2, 3, 20, 4)]


@pytest.fixture
def output(tmp_path):
    return tmp_path / "replies.jsonl"


@pytest.fixture
def batch(run, tmp_path, output):
    def invoke(*flags, entries=ENTRIES, output=output, **options):
        (path := tmp_path / "prompts.jsonl").write_text("".join(f"{json.dumps(entry)}\n" for entry in entries))
        return run(
            "--input", path, "--output", output, "--seed", 1, "--ignore-eos", "--draft", "none", *flags, **options
        )

    return invoke


def read(path, *keys):
    return [tuple(json.loads(line)[key] for key in keys) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("cut", [b"", b'{"num', b'{"number": 1, "request": "ab'])
def test_what_has_finished_is_kept_and_the_rest_is_as_in_an_unbroken_run(batch, output, tmp_path, monkeypatch, cut):
    steps, step = iter(range(100)), Engine.step

    def interrupted(engine):
        if next(steps) == 10:
            raise KeyboardInterrupt
        return step(engine)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", interrupted)
        assert batch().status == 130
    assert read(output, "line") == [(2,), (3,), (5,)], "they did not wait for the first"
    early = output.read_bytes()
    output.write_bytes(early + cut)

    assert "2 answered, 3 kept from before" in batch().err
    assert set(early.splitlines()) < set(output.read_bytes().splitlines())
    assert batch(output=(unbroken := tmp_path / "unbroken.jsonl")).out == ""
    assert read(output, "number", "line", "token_ids") == read(unbroken, "number", "line", "token_ids")
    assert [number for (number,) in read(output, "number")] == [1, 2, 3, 4, 5]


def test_corrected_and_added_entries_are_answered(batch, output):
    assert batch("-n", 2, entries=[{"prompt": "a", "n": 3, "top_p": 2}, "b"]).status == 1
    output.write_bytes(output.read_bytes().replace(b"\n", b"\r\n").rstrip())
    assert "5 answered, 2 kept" in batch("-n", 2, entries=[{"prompt": "a", "n": 3}, "b", "c"]).err
    assert read(output, "line", "error") == [(line, None) for line in (1, 1, 1, 2, 2, 3, 3)]


def test_a_higher_limit_redoes_only_the_answers_that_were_cut_short(run, output, tmp_path):
    (path := tmp_path / "prompts.csv").write_text("prompt,guided_regex\na,[a-z]{2}\nb,[a-z]{9}\nc,[a-z]{20}\n")

    def attempt(limit):
        return run("--input", path, "--output", output, "--max-tokens", limit, "--draft", "none")

    first = attempt(6).err
    assert "3 answered; " in first
    assert "2 cut short" in first
    before, beginnings = output.read_bytes(), read(output, "text")
    assert "0 answered, 3 kept" in (again := attempt(6).err)
    assert "2 cut short" in again
    assert output.read_bytes() == before

    assert "2 answered, 1 kept" in (second := attempt(12).err)
    assert "1 cut short" in second
    assert "1 answered, 2 kept" in (third := attempt(30).err)
    assert "cut short" not in third
    assert output.read_bytes().splitlines()[0] == before.splitlines()[0]
    texts = [text for (text,) in read(output, "text")]
    assert [len(text) for text in texts] == [2, 9, 20]
    assert [(text[:6],) for text in texts] == beginnings


@pytest.mark.parametrize(("limit", "summary"), [(6, "1 answered, 6 kept"), (12, "5 answered, 2 kept")])
def test_a_file_of_release_0_1_0_resumes(run, output, monkeypatch, limit, summary):
    """That release wrote it with these flags and a limit of 6, and ignored the last entry's `guided_choice`."""
    folder = Path(__file__).parent / "results-format-1"
    monkeypatch.setattr(SafetensorsCheckpoint, "fingerprint", lambda checkpoint: "tiny")
    shutil.copy(folder / "replies.jsonl", output)
    before = read(output, "text", "seed")
    flags = ("--input", folder / "prompts.jsonl", "--output", output, "--seed", 1, "--max-tokens", limit)
    assert summary in run(*flags).err
    after = read(output, "text", "seed")
    assert after[:2] == before[:2]
    assert (after[:-1] == before[:-1]) == (limit == 6)
    assert after[-1][0] in ("yes", "no")
    assert read(output, "format") == [(2,)] * 7
    assert "0 answered, 7 kept" in run(*flags).err


def test_a_pipe_resumes(run, output):
    run("--input", "-", "--output", output, stdin=b"a\n")
    assert "1 answered, 1 kept" in run("--input", "-", "--output", output, stdin=b"a\nb\n").err


def test_nothing_else_is_overwritten(batch, run, model, output, tmp_path):
    batch()
    output.write_bytes(before := output.read_bytes().partition(b"\n")[2])
    save_tiny_model(tmp_path / model.name, seed=1)
    for result in (
        *(batch("-q", *flags) for flags in (("--temperature", 0.5), ("--seed", 2), ("--weights", "int8"))),
        *(batch("-q", entries=entries) for entries in (["a", "b"], ENTRIES[:1], [one | {"id": 1} for one in ENTRIES])),
        batch("-q", model=tmp_path / model.name),
    ):
        result.assert_refused("result 2 in", "another model, prompt or options")
    with closing(Results(str(output))):
        batch().assert_refused("another run is writing")
    assert output.read_bytes() == before

    for text in ("notes\n", "notes", '{"prompt": "a"}\n', '{"number": 1, "prompt": "a"}'):
        output.write_text(text)
        batch().assert_refused("replies.jsonl, line 1", "no result")
        assert output.read_text() == text
    batch(output=tmp_path).assert_refused("no plain file")
    batch(output=tmp_path / "absent/replies.jsonl").assert_refused("cannot write")
    run("a", "--output", output).assert_refused("--input")
