import json
import sys

import pytest

from sooner import SamplingParams
from sooner.cli import terminal
from sooner.engine.engine import Engine


@pytest.fixture
def batch(run, tmp_path):
    def invoke(entries, *arguments):
        path = tmp_path / "prompts.jsonl"
        path.write_text("".join(f"{entry if isinstance(entry, str) else json.dumps(entry)}\n" for entry in entries))
        return run("--input", path, *arguments)

    return invoke


def test_results_keep_their_order_and_lines_override_flags(batch, llm):
    messages = [{"role": "user", "content": "b"}]
    entries = [
        {"id": "long", "prompt": "a", "max_tokens": 40, "reference": "x", "topic": "y"},
        {"messages": messages, "Max-Tokens": 2},
        {"prompt": [1, 2], "temperature": 1, "seed": 5},
    ]
    result = batch(entries, "--temperature", 0, "--raw", "--json")
    expected = [
        *llm.generate("a", SamplingParams(temperature=0, max_tokens=40)),
        *llm.chat(messages, SamplingParams(temperature=0, max_tokens=2)),
        *llm.generate([1, 2], SamplingParams(seed=5, max_tokens=24)),
    ]
    assert result.status == 0
    assert [printed["token_ids"] for printed in result.objects] == [reply.token_ids for reply in expected]
    assert [(printed["line"], printed["id"]) for printed in result.objects] == [(1, "long"), (2, None), (3, None)]
    assert result.err.splitlines()[-1].startswith("3 answered; ")


def test_prompts_are_framed_as_on_the_command_line(batch, llm):
    result = batch([{"prompt": "a"}, {"prompt": "a", "system": "own"}], "--system", "shared", "--json")
    assert [printed["prompt_token_ids"] for printed in result.objects] == [
        llm.tokenizer.encode_chat([{"role": "system", "content": system}, {"role": "user", "content": "a"}])
        for system in ("shared", "own")
    ]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("{broken", "not valid JSON"),
        ({"prompt": "a", "temprature": 0}, "did you mean 'temperature'"),
        ({"prompt": "a", "max_new_tokens": 3}, "use max_tokens"),
        ({"prompt": "a", "use_beam_search": True}, "use_beam_search is not supported"),
        ({"prompt": "a", "stop": ["a"] * 65}, "at most 64"),
        ({"prompt": "a", "top_p": 2}, "top_p"),
        ({"prompt": "a", "system": ["x"]}, "'system' must be text"),
        ({"prompt": "a" * 600}, "context"),
        ({"prompt": [9999]}, "9999"),
        ({"messages": [{"role": "usr", "content": "a"}]}, "usr"),
    ],
)
def test_a_bad_line_fails_alone(batch, entry, cause):
    result = batch([{"prompt": "a"}, "", entry, {"prompt": "b"}], "--json", "--quiet")
    assert result.status == 1
    assert [printed["finish_reason"] == "error" for printed in result.objects] == [False, True, False]
    assert result.err == f"error: {result.objects[1]['error']}\n"
    assert result.err.count("prompts.jsonl, line 3: ") == 1
    assert cause in result.err


def test_the_seed_repeats_a_batch_without_equating_its_lines(batch):
    def texts(*arguments):
        return [printed["text"] for printed in batch([{"prompt": "a"}] * 3, "--json", *arguments).objects]

    assert texts("--seed", 1) == texts("--seed", 1, "--max-batch", 1) != texts("--seed", 2)
    assert len(set(texts("--seed", 1))) == 3


def test_a_result_is_written_while_later_ones_run(batch, monkeypatch):
    events, step = [], Engine.step
    monkeypatch.setattr(Engine, "step", lambda engine: (events.append("step"), step(engine)))
    monkeypatch.setattr(terminal, "write", lambda text: events.append("write"))
    batch([{"prompt": "a", "max_tokens": count} for count in (2, 4, 3)], "--draft", "none", "--ignore-eos")
    assert events == ["step", "step", "write", "step", "step", "write", "write"]


def test_the_progress_bar_leaves_stdout_alone(batch, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    result = batch([{"prompt": "a"}] * 2, "--json")
    assert len(result.objects) == 2
    assert "2/2" in result.err


def test_plain_output_from_standard_input(run, llm):
    result = run("--input", "-", "--raw", "--temperature", 0, stdin=b"id;prompt\nfirst;a\n")
    [reply] = llm.generate("a", SamplingParams(temperature=0, max_tokens=24))
    assert result.out == f"==> first <==\n{reply.text}\n\n"


SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "check", "parameters": SCHEMA}}


def test_an_entry_takes_the_keys_of_a_request(batch, llm):
    messages = [{"role": "user", "content": "a"}]
    bodies = [
        {"max_completion_tokens": 3, "ignore_eos": True},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}},
        {"guided_choice": ["yes", "no"]},
        {"tools": [TOOL], "tool_choice": TOOL, "max_tokens": 200},
        {"system_prompt": "Be brief"},
    ]
    entries = [{"custom_id": "x", "body": {"model": "any", "messages": messages} | body} for body in bodies]
    entries.append({"custom_id": "y", "url": "/v1/completions", "body": {"prompt": "a"}})
    short, formed, chosen, called, briefed, raw = batch(entries, "--json", "--seed", 1, "--max-model-len", 512).objects
    assert (short["custom_id"], len(short["token_ids"])) == ("x", 3)
    assert formed["parsed"] in ({"ok": True}, {"ok": False})
    assert chosen["text"] in ("yes", "no")
    [call] = called["tool_calls"]
    assert (called["finish_reason"], call["function"]["name"]) == ("tool_calls", "check")
    assert json.loads(call["function"]["arguments"]).keys() == {"ok"}
    assert "Be brief" in llm.tokenizer.decode(briefed["prompt_token_ids"])
    assert raw["prompt_token_ids"] == [ord("a")]


def test_a_template_fills_prompts_and_columns_are_carried(run, llm):
    table = "id;Customer;review;max_tokens\r\n7;Zoë;Très bon;2\r\n".encode("cp1252")
    [result] = run("--input", "-", "--template", "Extract: {review}", "--raw", "--json", stdin=table).objects
    assert llm.tokenizer.decode(result["prompt_token_ids"]) == "Extract: Très bon"
    assert (result["id"], result["columns"]) == ("7", {"Customer": "Zoë", "review": "Très bon"})
    run("a", "--template", "{review}").assert_refused("--input")


def test_a_column_that_may_be_data_or_an_option_is_named_once(run):
    table = b"city,temperature,max_tokens\nOslo,1,2\nRome,21,2\n"
    [warning] = run("--input", "-", "--template", "{city}", "-q", stdin=table).err.splitlines()
    assert "'temperature' is read as an option" in warning
    assert run("--input", "-", "--template", "{city}: {temperature}", "-q", stdin=table).err == ""


@pytest.mark.parametrize("form", [SCHEMA, {"json": SCHEMA}, {"type": "json_schema", "json_schema": {"schema": SCHEMA}}])
def test_a_schema_from_a_file_gives_the_object_back(batch, run, tmp_path, form):
    (path := tmp_path / "schema.json").write_text(json.dumps(form, indent=2), encoding="utf-8-sig")
    whole, cut = batch(
        [{"prompt": "a"}, {"prompt": "a", "max_tokens": 3}], "--structured-outputs", path, "--json"
    ).objects
    [alone] = run("a", "--structured-outputs", json.dumps(form), "--json").objects
    for result in (whole, alone):
        assert result["parsed"] == json.loads(result["text"])
        assert result["parsed"].keys() == {"ok"}
    assert (cut["parsed"], cut["finish_reason"]) == (None, "length")
