import csv
import gzip
import io
import json
import os
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sooner import SamplingParams
from sooner.chat.entries import read_entry
from sooner.data import Record, lines, read_records
from sooner.data.framing import Framing
from sooner.data.template import Template
from sooner.errors import FileError, OptionError, RequestError

seeded = settings(deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])

ENTRIES = [
    {"id": "007", "category": "chat", "prompt": ' Say "é", then;\n\n🙂\u2028', "max_tokens": 8, "temperature": 0.5},
    {"id": "b", "prompt": "42", "response": "7", "ignore_eos": True},
]
EXPECTED = [
    ("007", "chat", ENTRIES[0]["prompt"], None, SamplingParams(max_tokens=8, temperature=0.5)),
    ("b", None, "42", "7", SamplingParams(ignore_eos=True)),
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
    "wrapped.json": json.dumps({"version": {"data": []}, "data": ENTRIES}, indent=2),
    "objects.txt": "\n".join(json.dumps(entry, indent=2) for entry in ENTRIES),
    "comma.csv": table(","),
    "excel.CSV": "Prompts;;\n;;\n" + table(";").replace("max_tokens", "Max Tokens").replace("0.5", "0,5") + ";;\n",
    "tabs.tsv": table("\t"),
    "tabs.txt": table("\t"),
}


@pytest.fixture
def read(tmp_path):
    def read(content, name="prompts.jsonl", template=None):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_records(tmp_path / name, template and Template(template)))

    return read


def params(record):
    return read_entry(record, Framing(is_chat=False), SamplingParams()).params


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_records(read, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        for newline in ("\n", "\r\n", "\r"):
            records = read(FILES[name].replace("\n", newline).encode(encoding), name)
            found = [(one.id, one.category, one.prompt, one.response, params(one)) for one in records]
            assert found == EXPECTED, (encoding, newline)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_short_and_odd_texts_keep_their_letters(read, encoding):
    for text in ("€5", "é", "“Größe” – ok…", "±§¶", "\x1b[0m é", "charset=windows-1252 é", "x" * 9000 + "é"):
        assert [record.prompt for record in read(text.encode(encoding), "a.txt")] == [text]
        assert [record.prompt for record in read(f"id;prompt\r\n1;{text}\r\n".encode(encoding), "a.csv")] == [text]


def test_a_character_across_the_samples_end_is_still_utf_8(read, monkeypatch):
    monkeypatch.setattr(lines, "SAMPLE_BYTES", 16)
    for start in ("", "a", "ab"):
        assert read(start + "€" * 20, "a.txt")[0].prompt == start + "€" * 20
    assert "not UTF-8" in read(b"plain for a long while\ncaf\xe9\n", "a.txt")[1].error


@pytest.mark.parametrize(("name", "start", "line"), [("a.jsonl", "", '"{}"\n'), ("a.csv", "\ufeffprompt\n", "{}\n")])
def test_one_bad_byte_garbles_no_other_line_of_a_unicode_file(read, name, start, line):
    good, bad = read((start + line.format("Café")).encode() + line.format("café").encode("cp1252"), name)
    assert good.prompt == "Café"
    assert "not UTF-8" in bad.error


def test_utf_16_that_is_cut_short_is_not_misread(read, monkeypatch, caplog):
    content = "Hello there".encode("utf-16")[:-1]
    [record] = read(content, "a.txt")
    assert ("save the file as UTF-8" in record.error, caplog.text) == (True, "")
    monkeypatch.setattr(lines, "SAMPLE_BYTES", 16)
    with pytest.raises(FileError, match="cut short"):
        read(content, "a.txt")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_mark_is_not_misread(read, encoding):
    assert all("save the file as UTF-8" in record.error for record in read("Hi\nHo\n".encode(encoding), "a.txt"))


@pytest.mark.parametrize(
    ("name", "numbers"),
    [("lines.jsonl", [1, 3]), ("indented.json", [3, 10]), ("wrapped.json", [6, 13]), ("excel.CSV", [4, 7])],
)
def test_line_numbers_are_the_editors(read, name, numbers):
    assert [record.line for record in read(FILES[name], name)] == numbers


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
        ({"question": "Hi", "answer": "4"}, {"prompt": "Hi", "response": "4", "options": {"answer": "4"}}),
        ({"instruction": "Add", "input": "1, 2"}, {"prompt": "Add\n\n1, 2"}),
        ({"instruction": "Add", "input": ""}, {"prompt": "Add"}),
        ({"text": "Hi"}, {"prompt": "Hi"}),
        ({"prompt": "Hi", "text": "a note"}, {"prompt": "Hi", "options": {"text": "a note"}}),
        ({"prompt": "Hi", "system_prompt": "Be brief"}, {"prompt": "Hi", "options": {"system": "Be brief"}}),
        (
            {"custom_id": "x", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": [USER], "n": 2}},
            {"id": "x", "messages": [USER], "options": {"n": 2}},
        ),
        (
            {"custom_id": "x", "url": "/v1/completions", "body": {"prompt": "Hi"}},
            {"id": "x", "prompt": "Hi", "is_raw": True},
        ),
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
        (b'{"prompt": "a\0"}', "not UTF-8"),
        (b'{"question": "a", "text": "b"}', "both 'question' and 'text'"),
        (b'{"custom_id": "a", "url": "/v1/embeddings", "body": {}}', "'/v1/embeddings' cannot be answered"),
        (b'{"promt": "a"}', "no prompt among 'promt'"),
        (b'{"prompt": ""}', "is empty"),
        (b'{"prompt": null}', "'prompt' is empty"),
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
    failed, good = read(f"id,prompt\n1,{bad}\n2,{'a' * 200_000}\n", "prompts.csv")
    assert "line 2: " in failed.error
    assert cause in failed.error
    assert len(good.prompt) == 200_000


def test_the_rows_that_a_stray_quote_takes_are_named(read):
    failed, good = read('id,prompt\n1,"To be\n2,Next\n3,"Third, yes"\n4,Last', "a.csv")
    assert "line 2: its quotes do not pair up, so all up to line 4 is left out" in failed.error
    assert good.prompt == "Last"


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        (
            "a.csv",
            'id,question\n1,"Define these:\nprompt, token, model\nin one line"\n2,Why?\n3,"How, then?"',
            ["Define these:\nprompt, token, model\nin one line", "Why?", "How, then?"],
        ),
        ("a.csv", "instruction,input,output\nAdd,1 2,3\nGreet,,Hi", ["Add\n\n1 2", "Greet"]),
        ("a.csv", "Text,label\nGood,1", ["Good"]),
        ("a.csv", "text\nHello\nText\nBye", ["Hello", "Text", "Bye"]),
        ("a.csv", 'prompt\nHello, world\n"One, two"\n"Hi" he said', ["Hello, world", "One, two", '"Hi" he said']),
        ("a.csv", 'Why is it?\nHello, world\n"One,\ntwo"', ["Why is it?", "Hello, world", "One,\ntwo"]),
        ("a.csv", 'id,"notes, misc",prompt\n1,x,  indented', ["  indented"]),
        ("a.csv", 'id, prompt\n1, "a, b"', ["a, b"]),
        ("a.tsv", 'id\tprompt\n1\t"To be\n2\t"Hi" he said\n3\tLast', ['"To be', '"Hi" he said', "Last"]),
        ("a.tsv", 'id\tprompt\n1\t"if a:\n\tb"\n2\tLast', ["if a:\n\tb", "Last"]),
    ],
)
def test_tables(read, name, content, prompts):
    assert [record.prompt for record in read(content, name)] == prompts


def test_a_template_takes_cells_as_text(read):
    first, second = read("Review Text;n\n{n} {{;007\n;1", "a.csv", "{{Extract}} {n}: {review text}")
    assert (first.prompt, second.prompt, first.options) == ("{Extract} 007: {n} {{", "{Extract} 1: ", {})
    good, bad = read('{"review": ["é", 1], "response": 5}\n{"reviews": "a"}', template="{review}")
    assert good.prompt == '["é", 1]'
    assert "line 2: there is no column 'review' for --template; did you mean 'reviews'" in bad.error
    for template in ("none", "{}", "{open", '{"a": {b}}', "{a!r}"):
        with pytest.raises(OptionError, match="must name columns"):
            Template(template)


def test_cells_are_typed_only_where_that_is_safe(read):
    records = read('prompt; stop; max_tokens\n[1, 2]; 10; 16.0\nprompt;stop;max_tokens\ntrue; "[""a""]"; 3', "a.csv")
    assert [(record.prompt, params(record)) for record in records] == [
        ("[1, 2]", SamplingParams(stop="10", max_tokens=16)),
        ("true", SamplingParams(stop="a", max_tokens=3)),
    ]
    assert params(*read('{"prompt": "a", "max_tokens": "4"}')).max_tokens == 4
    for ambiguous in read("prompt;max_tokens\na;1,500\nb;2.000", "a.csv"):
        with pytest.raises(RequestError, match="max_tokens"):
            params(ambiguous)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", "", "has no prompts"),
        ("a.txt", "\ufeff\n \n", "has no prompts"),
        ("a.json", "[]", "has no prompts"),
        ("a.csv", "prompt\n", "has no prompts"),
        ("a.csv", "a,b\n1,2\n", "no header row"),
        ("a.csv", 'id,words\n1,"Define:\nprompt, token\nnow"\n2,Why?', "no header row"),
        ("a.csv", "1,Why?\n2,Prompt\n3,How?", "no header row"),
        ("a.csv", "a,Why?\nb,Prompt\nc,How?", "line 2: this looks like a header"),
        (
            "a.tsv",
            'id\tprompt\n1\t"To be or not\n2\tNext\n3\tHe is 6 feet 2"\n4\tLast',
            "lines 2 to 4: .* stray quotes",
        ),
        ("a.parquet", b"PAR1\x15", "Parquet format; unpack or export"),
        ("a.csv", "prompt,Prompt\n1,2\n", "two 'prompt' columns"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt" "b"}\n]', "line 3: it is not valid JSON"),
        ("a.json", '[\n{"prompt": "a"},', "line 2: it is not valid JSON"),
        ("a.jsonl.gz", gzip.compress(b"{}", mtime=0), "gzip"),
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
