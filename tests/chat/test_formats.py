"""Each family's reasoning and calls, from scripted answers."""

import json

import llguidance
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sooner import SamplingParams
from sooner.chat.job import ChatJob, Tool
from sooner.chat.prompter import Prompter
from sooner.errors import RequestError
from sooner.text.events import Answer, CallArguments, CallBroken, CallEnd, CallStart, Finish, Text, joined
from sooner.text.formats.calls import WrittenCall
from sooner.text.formats.chat_format import detect_format
from sooner.text.formats.cursor import Cursor, run_whole
from sooner.text.formats.schemas import Schema
from sooner.text.formats.scribe import Scribe
from support.formats import EDIT, END, HI, NOW, TEMPLATES, read, tokenizer_of

QUICK = settings(max_examples=12, deadline=None, derandomize=True)
PIECES = ["a", " ", "\n", '"', "'", "\\", "é", "🙂", "{", "}", "]", ")", ",", "<", "1", "true", "</parameter>x"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
ATOMS = st.none() | st.booleans() | st.integers(-99, 99) | st.just(1.5e-7) | TEXTS
VALUES = st.recursive(ATOMS, lambda one: st.lists(one, max_size=2) | st.dictionaries(st.sampled_from("ab"), one))
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "text": TEXTS,
        "line": st.integers(-9, 999),
        "dry": st.booleans(),
        "tags": st.lists(TEXTS, max_size=2),
        "more": st.none() | st.dictionaries(st.sampled_from("ab"), VALUES),
    },
)


@pytest.fixture(scope="module")
def tokenizer_for(tmp_path_factory):
    made = {}

    def get(*key):
        return made.get(key) or made.setdefault(key, tokenizer_of(tmp_path_factory.mktemp("format"), *key))

    return get


@pytest.fixture(scope="module", params=TEMPLATES)
def family(request):
    return request.param


def message_of(answer):
    calls = [call.to_dict() for call in answer.calls]
    return {"role": "assistant", "content": answer.content, "reasoning_content": answer.reasoning, "tool_calls": calls}


def turn_of(tokenizer, message):
    """The tokens that the template gives an answer, without the end of its turn."""
    prompter = Prompter(tokenizer, 4096)
    before, after = (prompter.chat(ChatJob(messages=one, tools=(EDIT, NOW))).tokens for one in (HI, [*HI, message]))
    assert after[: len(before)] == before
    text = tokenizer.decode(after[len(before) :], skip_special_tokens=False)
    return tokenizer.encode(text.rpartition(END)[0] or text.rpartition("<|start|>assistant")[0].removesuffix("<|end|>"))


def parts(events):
    answer = Answer.of(events)
    return answer.reasoning, answer.content, [(call.name, json.loads(call.arguments)) for call in answer.calls]


def events_by_letter(tokenizer, pieces):
    """Cuts between characters, where the reader can only cut between tokens."""
    cursor = Cursor(tokenizer.marks)
    scribe = Scribe(tokenizer.marks, {tool.name: Schema(tool.parameters) for tool in (EDIT, NOW)})
    parser = tokenizer.format.read(cursor, scribe, is_reasoning=False)
    for piece in pieces:
        cursor.add(piece)
        next(parser)
    cursor.has_ended = True
    run_whole(parser)
    return joined(scribe.events)


@pytest.mark.parametrize("markers", ["special", "added", "text"])
@QUICK
@given(
    calls=st.lists(ARGUMENTS, max_size=2), thought=st.sampled_from(["", "Hm <\né"]), text=st.sampled_from(["", "So"])
)
def test_an_answer_reads_alike_at_every_cut_and_renders_as_written(
    tokenizer_for, family, markers, calls, thought, text
):
    tokenizer = tokenizer_for(family, markers)
    thought *= tokenizer.format.thinking.closing in TEMPLATES[family]
    calls = calls[: 1 if family == "harmony" else None]
    text = "Yes" if not calls else "" if family in ("llama", "harmony") else text
    described = [{"id": "abcdefghi", "function": {"name": "edit", "arguments": one}} for one in calls]
    tokens = turn_of(tokenizer, message_of(Answer(thought, text)) | {"tool_calls": described})

    whole = read(tokenizer, tokens)
    assert parts(whole) == (thought, text, [("edit", one) for one in calls])
    assert whole[-1].reason == ("tool_calls" if calls else "stop")
    assert joined(read(tokenizer, tokens, cuts=range(1, len(tokens) + 1))) == whole
    marked = tokenizer.marks.mark(tokenizer.decode(tokens, skip_special_tokens=False))
    for cut in range(0 if markers == "added" else len(marked)):  # Once marked, added and special tokens are alike.
        assert events_by_letter(tokenizer, [marked[:cut], marked[cut:]]) == whole[:-1]
    assert turn_of(tokenizer, message_of(Answer.of(whole))) == tokens


@settings(QUICK, max_examples=40)
@given(data=st.data())
def test_damaged_answers_read_alike_and_never_give_a_false_call(tokenizer_for, family, data):
    tokenizer = tokenizer_for(family, "text")
    call = tokenizer.format.calls.write([WrittenCall("edit", data.draw(ARGUMENTS), "abcdefghi")])
    start, length = data.draw(st.integers(0, len(call))), data.draw(st.integers(0, 9))
    fragments = [call, call[:start], call[:start] + call[start + length :], *tokenizer.format.markers, *PIECES[:4]]
    text = "".join(data.draw(st.lists(st.sampled_from(fragments), max_size=5)))
    events = events_by_letter(tokenizer, [text])
    assert events_by_letter(tokenizer, text) == events
    for place, event in enumerate(events):
        if isinstance(event, CallStart):
            arguments, end = events[place + 1 : place + 3]
            if isinstance(end, CallEnd):
                assert isinstance(json.loads(arguments.text), dict)
            else:
                assert isinstance(end, CallBroken)
                with pytest.raises(json.JSONDecodeError):
                    json.loads(arguments.text)


def test_a_call_that_is_cut_short_anywhere_is_text(tokenizer_for, family):
    tokenizer = tokenizer_for(family, "special")
    tokens = tokenizer.encode(
        tokenizer.format.calls.write([WrittenCall("edit", {"text": "a", "line": 12}, "abcdefghi")])
    )
    for length in range(len(tokens)):
        written = tokenizer.decode(tokens[:length], skip_special_tokens=False)
        is_header = family == "harmony" and "<|message|>" not in written
        assert parts(read(tokenizer, tokens[:length], finish="length")) == ("", "" if is_header else written, [])


def test_arguments_stream_as_they_are_written(tokenizer_for, family):
    tokenizer = tokenizer_for(family, "special")
    tokens = tokenizer.encode(tokenizer.format.calls.write([WrittenCall("edit", {"text": "x" * 40}, "abcdefghi")]))
    events = read(tokenizer, tokens, cuts=range(1, len(tokens)))
    assert sum(event == CallArguments("x") for event in events) >= 39


def hermes(arguments):
    return f'<tool_call>\n{{"name": "edit", "arguments": {arguments}}}\n</tool_call>'


def xml(**arguments):
    listed = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=edit>\n{listed}</function>\n</tool_call>"


LLAMA = '{"name": "now", "parameters": {}}'
FINAL = "<|start|>assistant<|channel|>final<|message|>"
THOUGHT = "<|channel|>analysis<|message|>Hm<|end|>"


@pytest.mark.parametrize(
    ("family", "text", "arguments"),
    [
        (
            "hermes",
            hermes('{"text": "</tool_call> \\u00e9\\ud83c\\udf27\\ud83c\n\\d"}'),
            {"text": "</tool_call> é🌧�\n\\d"},
        ),
        ("hermes", hermes('{"line": "3", "text": 4, "dry": "true"}'), {"line": 3, "text": "4", "dry": True}),
        ("hermes", hermes('{"line": "many"}'), {"line": "many"}),
        ("hermes", hermes('""'), {}),
        ("hermes", hermes("null"), {}),
        ("hermes", hermes('"{\\"line\\": 1}"'), {"line": 1}),
        ("hermes", '<tool_call>{"arguments": {"line": 1}, "name": "edit"}', {"line": 1}),
        ("qwen_xml", xml(text="\n  indented\n"), {"text": "\n  indented\n"}),
        ("qwen_xml", xml(text="12", line="12", dry="False"), {"text": "12", "line": 12, "dry": False}),
        (
            "qwen_xml",
            xml(text='{"a": 1}', tags="['a']", more="None"),
            {"text": '{"a": 1}', "tags": ["a"], "more": None},
        ),
        ("qwen_xml", xml(text="a\n</parameter>\nb</tool_call>"), {"text": "a\n</parameter>\nb</tool_call>"}),
        ("qwen_xml", xml(text=""), {"text": ""}),
        ("qwen_xml", "<tool_call><function=edit><parameter=line>1</parameter></function></tool_call>", {"line": 1}),
        (
            "glm",
            "<tool_call>edit\n<arg_key>text</arg_key>\n<arg_value> a\n</arg_value>\n</tool_call>",
            {"text": " a\n"},
        ),
        ("gemma4", '<|tool_call>call:edit{text:<|"|>"\\n<|"|>,line:3}<tool_call|>', {"text": '"\\n', "line": 3}),
        (
            "lfm2",
            '<|tool_call_start|>[edit(text="""a\n\\x41""", dry=True,)]<|tool_call_end|>',
            {"text": "a\nA", "dry": True},
        ),
        ("llama", '<|python_tag|>{"type": "function", "name": "edit", "parameters": {"line": "1"}}', {"line": 1}),
        ("harmony", "<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{}", {}),
    ],
)
def test_arguments_take_their_types_from_the_schema(tokenizer_for, family, text, arguments):
    for markers in ("special", "text"):
        assert parts(read(tokenizer_for(family, markers), text)) == ("", "", [("edit", arguments)])


@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        ("hermes", " a < b <tool \n", ("", " a < b <tool \n", 0)),
        ("hermes", f"\n<think>\nHm </thin\n</think>\n\nSo:\n{hermes('{}')}\n", ("Hm </thin", "So:", 1)),
        ("hermes", "No <think>here</think>", ("", "No <think>here</think>", 0)),
        ("hermes", "<tool_call>[1]</tool_call> ", ("", "<tool_call>[1]</tool_call> ", 0)),
        ("hermes", hermes("{a}") + "\n" + hermes("{}"), ("", hermes("{a}"), 1)),
        ("hermes", "So " + hermes('{"text": "a"}, "line": 1}'), ("", "So " + hermes('{"text": "a"}, "line": 1}'), 0)),
        ("hermes", hermes('{"tags": ' + "[" * 5000), ("", hermes('{"tags": ' + "[" * 5000), 0)),
        ("hermes", f"<think>Use <tool_call>.\n{hermes('{}')}", ("Use <tool_call>.", "", 1)),
        ("hermes", f"<think>{hermes('{}')} No.", (f"{hermes('{}')} No.", "", 0)),
        ("hermes", f"<think>{hermes('{}')}</think>No.", (hermes("{}"), "No.", 0)),
        ("glm", "Use <tool_call> and then </tool_call>.", ("", "Use <tool_call> and then </tool_call>.", 0)),
        ("llama", f"<|python_tag|>{LLAMA}; {LLAMA}\n", ("", "", 2)),
        ("llama", '{"name": "Ada"}', ("", '{"name": "Ada"}', 0)),
        ("llama", f"Like {LLAMA}", ("", f"Like {LLAMA}", 0)),
        ("llama", f"{LLAMA}\n\nIs that all?", ("", "Is that all?", 1)),
        ("harmony", f"{THOUGHT}{FINAL}Yes", ("Hm", "Yes", 0)),
        ("harmony", f"{THOUGHT}<|start|>assistant{THOUGHT}{FINAL}Yes", ("Hm\n\nHm", "Yes", 0)),
        (
            "harmony",
            "<|channel|>commentary<|message|>Wait<|end|><|start|>assistant to=functions.now<|message|>{}<|call|>",
            ("", "Wait", 1),
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_a_call_and_what_is_text(tokenizer_for, family, text, expected):
    for markers in ("special", "text"):
        reasoning, content, calls = parts(read(tokenizer_for(family, markers), text))
        assert (reasoning, content, len(calls)) == expected


def test_a_marker_that_is_spelled_out_is_only_quoted(tokenizer_for):
    text = f"<think>a</think>{hermes('{}')}"
    assert parts(read(tokenizer_for("hermes", "added"), list(text.encode()))) == ("", text, [])


@pytest.mark.parametrize("family", ["hermes", "gemma4", "mistral", "harmony"])
@pytest.mark.parametrize("markers", ["special", "text"])
def test_stops_apply_to_the_answer_alone(tokenizer_for, family, markers):
    tokenizer = tokenizer_for(family, markers)
    tokens = turn_of(tokenizer, message_of(Answer("Rain\nfinal", "Yes < Rain")))
    params = SamplingParams(stop=["Rain", "\n", "final", "<|c!", "</t!"])
    for cuts in (None, range(1, 20)):
        assert parts(read(tokenizer, tokens, cuts=cuts, params=params)) == ("Rain\nfinal", "Yes < ", [])


def test_a_stop_at_the_reasonings_end_is_meant_for_it(tokenizer_for):
    events = read(tokenizer_for("hermes", "special"), "<think>a</think>b", params=SamplingParams(stop="</think>"))
    assert parts(events) == ("a", "", [])


def test_later_calls_are_dropped_where_one_is_wanted(tokenizer_for):
    events = read(tokenizer_for("hermes", "special"), hermes("{}") * 2 + "Bye", several_calls=False)
    assert events == [CallStart("edit"), CallArguments("{}"), CallEnd(), Text("Bye"), Finish("tool_calls", None)]


@pytest.mark.parametrize(
    "schema",
    [{"properties": 3}, {"properties": {"line": {"$ref": "#/properties/line"}}}, {"$ref": 1, "anyOf": [[], None]}],
)
def test_any_schema_can_be_read_by(tokenizer_for, schema):
    events = read(tokenizer_for("qwen_xml", "special"), xml(line=1), tools=[Tool("edit", parameters=schema)])
    assert parts(events)[2] == [("edit", {"line": 1})]


def test_a_templates_own_tools_need_no_instructions(tokenizer_for, family):
    tokenizer = tokenizer_for(family, "special")
    text = Prompter(tokenizer, 4096).render(ChatJob(messages=HI, tools=[EDIT]))[1].text
    assert text == tokenizer.render_chat(HI, tools=[EDIT.to_dict()])


def test_a_flag_names_a_format_that_the_template_does_not_show():
    unknown = "{{ tools }}<calls>"
    assert detect_format(unknown, ()).has_unknown_calls
    assert not detect_format("{{ messages }}", ()).has_unknown_calls
    named = detect_format(unknown, (), "qwen3_coder", "mistral")
    assert (named.calls, named.takes_tools) == (detect_format(TEMPLATES["qwen_xml"], ()).calls, True)
    assert named.thinking.opening == "[THINK]"
    assert detect_format(TEMPLATES["mistral"], (), "mistral") == detect_format(TEMPLATES["mistral"], ())


@pytest.mark.parametrize("source", ["{{ tools }}<tool_call> is <tool_calls>[]", "{{ messages[0].tool_calls }}"])
def test_other_formats_are_reported(source):
    form = detect_format(source, ())
    assert (form.has_unknown_calls, form.takes_tools) == (True, False)


def grammar_of(tokenizer, *tools):
    job = ChatJob(messages=HI, tools=tools, tool_choice="required")
    return Prompter(tokenizer, 2**20).chat(job).params.structured_outputs.grammar


def accepts(tokenizer, grammar, text):
    vocabulary = llguidance.LLTokenizer(tokenizer.to_json(), eos_token=tokenizer.eos_token_id)
    matcher, tokens = llguidance.LLMatcher(vocabulary, grammar, log_level=0), tokenizer.encode(text)
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def test_a_forced_call_may_be_as_the_template_writes_it(tokenizer_for, family):
    tokenizer = tokenizer_for(family, "special")
    call = {"id": "abcdefghi", "function": {"name": "edit", "arguments": {"line": 1, "tags": ["a"]}}}
    tokens = turn_of(tokenizer, {"role": "assistant", "content": "", "tool_calls": [call]})
    text, grammar = tokenizer.decode(tokens, skip_special_tokens=False), grammar_of(tokenizer, EDIT)
    assert accepts(tokenizer, grammar, text.removesuffix("<|call|>"))
    assert not accepts(tokenizer, grammar, text.removesuffix("<|call|>").replace("1", "x"))


def test_forced_calls_need_no_line_between_them(tokenizer_for):
    tokenizer = tokenizer_for("qwen_xml", "special")
    assert accepts(tokenizer, grammar_of(tokenizer, EDIT), xml(line=1) + xml(line=2))


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "string", "minLength": "1"}, "a"),
        ({"type": "array", "items": {"$ref": "#/properties/other/anyOf/0"}}, "[1]"),
        ({"type": "array", "items": {"$ref": "#/properties/text"}}, "[[], [[]]]"),
    ],
)
def test_odd_schemas_can_be_forced(tokenizer_for, schema, value):
    tokenizer = tokenizer_for("qwen_xml", "special")
    tool = Tool("edit", parameters={"properties": {"text": schema, "other": {"anyOf": [{"type": "integer"}]}}})
    assert accepts(tokenizer, grammar_of(tokenizer, tool), xml(text=value))


def test_a_grammar_grows_no_faster_than_its_schema(tokenizer_for):
    definitions = {f"d{n}": {"type": "object", "description": "x" * 200} for n in range(100)}
    properties = {name: {"type": "array", "items": {"$ref": f"#/$defs/{name}"}} for name in definitions}
    many = Tool("edit", parameters={"properties": properties, "$defs": definitions})
    assert len(grammar_of(tokenizer_for("qwen_xml", "special"), many)) < 4 * len(json.dumps(many.parameters))
    nested = {"type": "integer"}
    for _ in range(30):
        nested = {"type": ["array", "array"], "items": nested}
    assert len(grammar_of(tokenizer_for("lfm2", "special"), Tool("edit", None, {"properties": {"a": nested}}))) < 9999
    definitions["d0"]["description"] *= 500
    definitions |= {name: {"items": {"$ref": "#/$defs/d0"}} for name in list(definitions)[1:]}
    with pytest.raises(RequestError, match="too large to enforce"):
        grammar_of(tokenizer_for("qwen_xml", "special"), many)


def test_half_a_character_in_a_tool_is_replaced(tokenizer_for):
    tool, tokenizer = Tool("edit", "\ud83c", {"properties": {"\ud83c": {"const": 1}}}), tokenizer_for("glm", "special")
    assert "\ufffd" in grammar_of(tokenizer, tool)
    prepared = Prompter(tokenizer, 4096).chat(ChatJob(messages=HI, tools=[tool]))
    assert tokenizer.decode(prepared.tokens).count("\ufffd") == 2


@pytest.mark.parametrize(("effort", "named"), [("none", "low"), ("medium", "medium"), ("xhigh", "high")])
def test_gpt_oss_is_told_an_effort_that_it_knows(tokenizer_for, effort, named):
    tokenizer = tokenizer_for("harmony", "special").with_template("{{ reasoning_effort }} " + TEMPLATES["harmony"])
    assert Prompter(tokenizer, 4096).render(ChatJob(messages=HI, effort=effort))[1].text.split()[0] == named


def test_text_beside_a_call_stays_before_its_result(tokenizer_for):
    template = (
        "{{ tools }}|{% for m in messages if m.role != 'tool' %}{% for c in m.tool_calls or [] %}"
        "<|tool_call>{{ c.function.name }}{{ c.function.arguments }}={{ messages[-1].content }}{% endfor %}"
        "{{ m.content }};{% endfor %}"
    )
    said = {"role": "assistant", "content": "Wait", "tool_calls": [{"function": {"name": "now", "arguments": {}}}]}
    tokenizer, result = tokenizer_for("gemma4", "special").with_template(template), {"role": "tool", "content": "Noon"}
    assert tokenizer.render_chat([*HI, said, result], tools=[NOW.to_dict()]).endswith("|Hi;Wait<|tool_call>now{}=Noon;")
