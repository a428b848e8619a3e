import csv
import gzip
import io
import json
import os
import sys
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sooner.data import Record, read_records
from sooner.errors import FileError

seeded = settings(deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])

ENTRIES = [
    {"id": "007", "category": "chat", "prompt": ' Say "é", then;\n\n🙂\u2028', "max_tokens": 8, "temperature": 0.5},
    {"id": "b", "prompt": "42", "response": "7", "ignore_eos": True},
]
EXPECTED = [
    Record(
        line=0, id="007", category="chat", prompt=ENTRIES[0]["prompt"], options={"max_tokens": 8, "temperature": 0.5}
    ),
    Record(line=0, id="b", prompt="42", response="7", options={"ignore_eos": True}),
]
USER, ASSISTANT = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}


def table(delimiter):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(ENTRIES[0] | ENTRIES[1]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(ENTRIES)
    return text.getvalue()


FILES = {
    "lines.jsonl": "\n \n".join(json.dumps(entry, ensure_ascii=False) for entry in ENTRIES),
    "upper.jsonl": "".join(json.dumps({key.upper(): entry[key] for key in entry}) + "\n" for entry in ENTRIES),
    "array.jsonl": json.dumps(ENTRIES),
    "indented.json": "\n" + json.dumps(ENTRIES, indent=2),
    "pasted.json": "```json\n// Mine\n" + json.dumps(ENTRIES, indent=2).replace("\n]", ",\n]") + "\n```",
    "objects.txt": "\n".join(json.dumps(entry, indent=2) for entry in ENTRIES),
    "comma.csv": table(","),
    "excel.CSV": "Prompts;;\n;;\n" + table(";").replace("max_tokens", "Max Tokens").replace("0.5", "0,5") + ";;\n",
    "tabs.tsv": table("\t"),
    "tabs.txt": table("\t"),
}


@pytest.fixture
def read(tmp_path):
    def read(content, name="prompts.jsonl"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_records(tmp_path / name))

    return read


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_records(read, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        for newline in ("\n", "\r\n", "\r"):
            records = read(FILES[name].replace("\n", newline).encode(encoding), name)
            assert [replace(record, line=0) for record in records] == EXPECTED, (encoding, newline)


@pytest.mark.parametrize(
    ("name", "lines"), [("lines.jsonl", [1, 3]), ("indented.json", [3, 10]), ("excel.CSV", [4, 7])]
)
def test_line_numbers_are_the_editors(read, name, lines):
    assert [record.line for record in read(FILES[name], name)] == lines


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("Hi", {"prompt": "Hi"}),
        ([1, 2], {"prompt": [1, 2]}),
        ({"prompt_token_ids": [1, 2], "seed": None}, {"prompt": [1, 2]}),
        ({"prompt": "Hi", "completion": "Hello", "id": 0}, {"prompt": "Hi", "response": "Hello", "id": 0}),
        ([USER, ASSISTANT], {"messages": [USER, ASSISTANT]}),
        ({"Messages": [{"Role": "USER", "Content": "Hi"}]}, {"messages": [USER]}),
        ({"prompt": "Hi", "messages": [USER]}, {"messages": [USER]}),
        ({"turns": ["Hi", "More"]}, {"messages": [USER], "turns": ["Hi", "More"]}),
        (
            {
                "system": "Be brief",
                "conversations": [{"from": "Human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}],
            },
            {"messages": [{"role": "system", "content": "Be brief"}, USER, ASSISTANT]},
        ),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"Name": "f"}]}]},
            {"messages": [{"role": "assistant", "content": None, "tool_calls": [{"Name": "f"}]}]},
        ),
    ],
)
def test_conventions(read, entry, expected):
    assert read(json.dumps(entry)) == read(json.dumps([entry])) == [Record(line=1, **expected)]


@pytest.mark.parametrize("first", ["[INST] Hi [/INST]", "{name}, hello ", "Define these words: cue, prompt, hint"])
def test_plain_text(read, first):
    assert read(f"{first}\r\n\r\n42", "prompts.txt") == [Record(line=1, prompt=first), Record(line=3, prompt="42")]


@pytest.mark.parametrize("position", [0, 1, 2])
@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b'{"prompt": "cut', "not valid JSON"),
        (b'{"prompt": "cut",', "not valid JSON"),
        (b'{"prompt": ' + b"[" * 100_000, "not valid JSON"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"promt": "a"}', "no prompt among 'promt'"),
        (b'{"prompt": ""}', "is empty"),
        (b'{"prompt": [1, true]}', "token ids"),
        (b'{"prompt": "a", "Prompt": "b"}', "given twice"),
        (b'{"prompt": "a", "turns": ["b"]}', "both 'prompt' and 'turns'"),
        (b'{"prompt": "a", "response": 1}', "must be text"),
        (b'{"messages": "a"}', "must be a list"),
        (b'{"messages": [{"content": "a"}]}', "message 1 has no role"),
        (b'{"messages": [{"role": "user"}]}', "message 1 has no text"),
        (b"3", "not a prompt"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_fails_alone(read, bad, cause, position):
    lines = [b'{"prompt": "a"}'] * 2
    lines.insert(position, bad)
    records = read(b"\n".join(lines))
    error = records.pop(position).error
    assert f"prompts.jsonl, line {position + 1}: " in error
    assert cause in error
    assert [record.prompt for record in records] == ["a", "a"]


def test_a_bad_line_keeps_its_id(read):
    assert read('{"id": "x", "prompt": 1}')[0].id == "x"


@pytest.mark.parametrize(("bad", "cause"), [("Hello, world", "more cells"), ('"Hi" he said', "quotes")])
def test_a_bad_row_fails_alone(read, bad, cause):
    failed, good = read(f"prompt\n{bad}\n{'a' * 200_000}\n", "prompts.csv")
    assert "line 2: " in failed.error
    assert cause in failed.error
    assert len(good.prompt) == 200_000


def test_whole_numbers_come_back_as_integers(read):
    records = read("prompt,max_tokens\na,16.0\nb,2.000", "a.csv")
    assert [repr(record.options["max_tokens"]) for record in records] == ["16", "'2.000'"]


def test_cells_are_typed_only_where_that_is_safe(read):
    records = read('prompt; stop; max_tokens\n[1, 2]; 10; 1,500\nprompt;stop;max_tokens\ntrue; "[""a""]"; 3', "a.csv")
    assert [(record.prompt, record.options) for record in records] == [
        ("[1, 2]", {"stop": "10", "max_tokens": "1,500"}),
        ("true", {"stop": ["a"], "max_tokens": 3}),
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", "", "has no prompts"),
        ("a.txt", "\ufeff\n \n", "has no prompts"),
        ("a.json", "[]", "has no prompts"),
        ("a.csv", "prompt\n", "has no prompts"),
        ("a.csv", "a,b\n1,2\n", "no header row"),
        ("a.csv", "prompt,Prompt\n1,2\n", "two 'prompt' columns"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt" "b"}\n]', "line 3: it is not valid JSON"),
        ("a.json", '[\n{"prompt": "a"},', "line 2: it is not valid JSON"),
        ("a.jsonl.gz", gzip.compress(b"{}", mtime=0), "gzip"),
        ("a.txt", "Hello".encode("utf-16")[:-1], "cut short"),
    ],
)
def test_unusable_files(read, name, content, cause):
    with pytest.raises(FileError, match=cause):
        read(content, name)


@pytest.mark.parametrize("name", ["missing.jsonl", "."])
def test_unreadable_paths(tmp_path, name):
    with pytest.raises(FileError, match="cannot read"):
        next(read_records(tmp_path / name))


def test_standard_input_is_streamed_and_left_open(monkeypatch):
    reading, writing = os.pipe()
    os.set_blocking(reading, False)  # Reading ahead then ends the stream, where it would otherwise hang the test.
    with open(reading) as stdin, open(writing, "wb", buffering=0) as pipe:
        monkeypatch.setattr(sys, "stdin", stdin)
        records = read_records("-")
        pipe.write(b'{"prompt": "a"}\n')
        assert next(records).prompt == "a"
        pipe.write(b"oops\n")
        assert next(records).error.startswith("standard input, line 2")
        records.close()
        assert not stdin.closed


PIECES = [
    *(bytes([byte]) for byte in b'{}[]",:;\n\t 1\xff\0'),
    b"prompt",
    b'"prompt"',
    b'"messages"',
    b'"role"',
    b"null",
]


@seeded
@given(pieces=st.lists(st.sampled_from(PIECES), max_size=30), name=st.sampled_from(["a.jsonl", "a.csv", "a.txt"]))
def test_any_bytes_give_records_or_a_file_error(read, pieces, name):
    try:
        records = read(b"".join(pieces), name)
    except FileError:
        return
    for record in records:
        assert [record.prompt, record.messages, record.error].count(None) == 2
