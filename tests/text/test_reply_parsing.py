"""Reasoning and tool calls come out the same however the text is cut."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sooner.text.reasoning import ReasoningSplitter
from sooner.text.tool_calls import JsonParser, TaggedParser

CALL = '{"name": "f", "arguments": {"x": "</tool_call> é"}}'
TAGGED, PARSED = f"<tool_call>\n{CALL}\n</tool_call>", ("f", '{"x": "</tool_call> é"}')
LLAMA = '{"name": "f", "parameters": {"x": "</tool_call> é"}}'


def parse(pieces, parser):
    splitter, parser, results = ReasoningSplitter(), parser(["f"]), ["", "", []]
    for place, piece in enumerate([*pieces, ""]):
        thought, answer = splitter.push(piece, final=place == len(pieces))
        for index, part in enumerate((thought, *parser.push(answer, final=place == len(pieces)))):
            results[index] += part
    return tuple(results)


@pytest.mark.parametrize(
    ("parser", "text", "expected"),
    [
        (TaggedParser, " a < b <tool \n", ("", " a < b <tool \n", [])),
        (TaggedParser, f"{TAGGED}{TAGGED}\n", ("", "", [PARSED, PARSED])),
        (TaggedParser, f"\n<think>\nHm </thin\n</think>\n\nSo:\n{TAGGED}", ("Hm </thin", "So:", [PARSED])),
        (TaggedParser, f"<think>{TAGGED}", (TAGGED, "", [])),
        (TaggedParser, f"<tool_call>{CALL}", ("", "", [PARSED])),
        (TaggedParser, 'Hm <tool_call>{"name": "f", "argu', ("", 'Hm <tool_call>{"name": "f", "argu', [])),
        (TaggedParser, "<tool_call>[1]</tool_call> ", ("", "<tool_call>[1]</tool_call> ", [])),
        (TaggedParser, "No <think>here</think>", ("", "No <think>here</think>", [])),
        (JsonParser, f"<|python_tag|>{LLAMA}; {LLAMA}\n", ("", "", [PARSED, PARSED])),
        (JsonParser, '{"name": "Ada"}', ("", '{"name": "Ada"}', [])),
        (JsonParser, f"Like {LLAMA}", ("", f"Like {LLAMA}", [])),
        (JsonParser, f"{LLAMA} is an example", ("", f"{LLAMA} is an example", [])),
    ],
)
def test_at_every_chunk_size(parser, text, expected):
    for size in range(1, len(text) + 1):
        assert parse([text[start : start + size] for start in range(0, len(text), size)], parser) == expected


FRAGMENTS = [
    TAGGED,
    LLAMA,
    CALL,
    "<tool_call>",
    "</tool_call>",
    "<think>",
    "</think>",
    "<|python_tag|>",
    "<",
    " ",
    "\n",
    "a",
    ";",
]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=9), st.sampled_from([TaggedParser, JsonParser]))
def test_any_text_parses_alike_whole_and_letter_by_letter(fragments, parser):
    text = "".join(fragments)
    assert parse([text], parser) == parse(text, parser) == parse(fragments, parser)
