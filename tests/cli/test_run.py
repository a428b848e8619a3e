import json
import re
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from sooner import SamplingParams
from sooner.cli.flags import EngineFlags, SamplingFlags
from sooner.cli.terminal import neutralise
from sooner.options import Options

ROOT = Path(__file__).parents[2]
SEEDED = SamplingParams(seed=3, max_tokens=24)
HI = [{"role": "user", "content": "Hi"}]


def test_flags_mirror_the_options():
    assert list(EngineFlags.__annotations__) == [field.name for field in fields(Options)]
    assert {*SamplingFlags.__annotations__, "seed", "logits_processor"} == {
        field.name for field in fields(SamplingParams)
    }


def test_the_reference_names_every_flag(sooner):
    reference = (ROOT / "docs/reference.md").read_text() + (ROOT / "docs/command-line.md").read_text()
    flags = set(re.findall(r"--[a-z-]+[a-z]\b", sooner("run", "--help").out + sooner("replay", "--help").out))
    assert "--kv-cache-gb" in flags
    assert not [flag for flag in flags if flag not in reference]


def test_version_and_bare_command(sooner):
    assert re.fullmatch(r"sooner \d+\.\d+\S*\n", sooner("--version").out)
    assert "replay" in sooner().out


def test_stdout_holds_the_answer_alone(run, llm):
    result = run("Hi", "--seed", 3)
    assert (result.status, result.out) == (0, llm.chat(HI, SEEDED)[0].text + "\n")
    settings, speed = result.err.splitlines()
    assert "1 thread;" in settings
    assert re.match(r"24 tokens, [\d,.]+ tokens/s, [\d.]+ tokens/step", speed)
    assert run("Hi", "--quiet").err == ""


def test_json_has_the_fields_of_the_reply(run, llm):
    [printed] = run("Hi", "--seed", 3, "--json").objects
    expected = llm.chat(HI, SEEDED)[0].to_dict()
    assert printed.pop("stats").keys() == expected.pop("stats").keys()
    assert printed == expected


def test_raw_system_and_piped_prompts(run, llm):
    def prompt_of(*arguments, **options):
        return run(*arguments, "--json", **options).objects[0]["prompt_token_ids"]

    assert prompt_of("Hi", "--raw") == list(b"Hi")
    assert prompt_of("--raw", stdin="Hi\r\nthere\r\n".encode("utf-16")) == list(b"Hi\nthere")
    assert prompt_of("Hi", "--system", "Be") == llm.tokenizer.encode_chat([{"role": "system", "content": "Be"}, *HI])


def test_a_model_without_a_template_continues_the_text(run, own_model):
    (own_model / "chat_template.jinja").unlink()
    assert run("Hi", "--json", model=own_model).objects[0]["prompt_token_ids"] == list(b"Hi")
    run("Hi", "--system", "Be", "--quiet", model=own_model).assert_refused("no chat template", "--system")


def test_flags_left_out_take_the_models_defaults(run, llm, own_model):
    (own_model / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 2, "temperature": 9}))
    [printed] = run("Hi", "--seed", 3, "--temperature", 3, "--json", model=own_model).objects
    assert printed["text"] == llm.chat(HI, SamplingParams(seed=3, max_tokens=24, temperature=3, top_k=2))[0].text


def test_repeated_flags(run, llm):
    tokens = llm.chat(HI, SEEDED)[0].token_ids
    [printed] = run("Hi", "--seed", 3, "--stop-token-ids", tokens[2], "--stop-token-ids", tokens[9], "--json").objects
    assert printed["token_ids"] == tokens[:3]


def test_a_prediction_file_reaches_the_drafter(run, tmp_path):
    (path := tmp_path / "expected.txt").write_text("0123456789" * 5)
    flags = ("Hi", "--draft", "prediction", "--draft-tokens", 8, "--seed", 3, "--json")

    def drafted(*more):
        return run(*flags, *more).objects[0]["stats"]["drafted_tokens"]

    assert drafted("--prediction-file", path) == drafted("--prediction", path.read_text()) > drafted() == 0


def test_the_example_drafter_guesses_and_leaves_the_text(run):
    flags = ("Hi", "--temperature", 0, "--max-tokens", 200, "--ignore-eos", "--draft-tokens", 4, "--json", "--quiet")
    result = run(*flags, "--draft", f"{ROOT}/examples/custom_drafter.py:Bigrams")
    assert result.err == ""
    assert result.objects[0]["stats"]["accepted_by"]["Bigrams"] > 0
    assert result.objects[0]["token_ids"] == run(*flags, "--draft", "none").objects[0]["token_ids"]


def test_warnings_reach_stderr_even_when_quiet(run):
    assert run("Hi", "--backend", "reference", "--quiet").err.startswith("warning: on reference, rounding")


@pytest.mark.parametrize(("is_terminal", "no_colour"), [(True, ""), (True, "1"), (False, "")])
def test_guesses_are_coloured_only_on_a_colour_terminal(run, model, monkeypatch, is_terminal, no_colour):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_colour)
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: is_terminal)
    result = run("Hi", "--seed", 3, "--draft", "none", "--draft", model, "--draft-tokens", 4, "--show-guesses")
    is_coloured = is_terminal and not no_colour
    assert ("\x1b[32m" in result.out) == (f"guessed by: \x1b[32m{model.name}" in result.err) == is_coloured


def test_control_characters_are_spelled_out_only_for_a_terminal(run, monkeypatch):
    flags = ("Hi", "--seed", 3, "--max-tokens", 300, "--ignore-eos", "--quiet")
    control = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")
    assert control.search(run(*flags).out)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert not control.search(run(*flags).out)
    assert neutralise("[red]\x1b[2J\x9b\té\r\n", sys.stdout) == "[red]\\x1b[2J\\x9b\té\n"
