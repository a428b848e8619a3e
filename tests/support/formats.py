"""Small templates in each family's format, tokenizers to match, and a way to read a scripted answer."""

import json

import tokenizers

from sooner.chat.answers import AnswerReader
from sooner.chat.job import ChatJob, Tool
from sooner.chat.prompter import Prompter
from sooner.replies import Piece, Reply
from sooner.text.detokenizer import Detokenizer
from sooner.text.tokenizer import Tokenizer
from support.tiny import save_tiny_tokenizer

END = "<|im_end|>"
_THINK = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"


def _chatml(thought, calls, tools="{{ tools | tojson }}"):
    return (
        "{% if tools %}" + tools + "{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}{{ '\\n' }}"
        f"{thought}{{{{ m.content }}}}{calls}{END}"
        "{% endfor %}<|im_start|>assistant{{ '\\n' }}"
    )


def _each_call(body, between=""):
    return (
        "{% for c in m.tool_calls or [] %}{% set name, args = c.function.name, c.function.arguments %}"
        f"{{{{ {json.dumps(between)} if not loop.first }}}}{body}{{% endfor %}}"
    )


_GEMMA_VALUE = (
    "{% macro value(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}"
    "{% elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_PYTHON_VALUE = (
    "{% macro value(v) %}{% if v is string %}{{ v | tojson }}{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v.items() %}{{ k | tojson }}: {{ value(x) }}{{ ', ' if not loop.last }}{% endfor %}{{ '}' }}"
    "{% elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ ', ' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v }}{% endif %}{% endmacro %}"
)
_XML_VALUE = "{{ v | tojson if v is mapping or (v is sequence and v is not string) else v }}"
_GLM_PAIR = "<arg_key>{{ k }}</arg_key>GAP<arg_value>{{ v if v is string else v | tojson }}</arg_value>GAP"
_GLM = "<tool_call>{{ name }}GAP{% for k, v in args.items() %}" + _GLM_PAIR + "{% endfor %}</tool_call>"
_MISTRAL_THOUGHT = "{% if m.reasoning_content %}[THINK]{{ m.reasoning_content }}[/THINK]{% endif %}"
_ENVELOPE = '{"name": "{{ name }}", "KEY": {{ args | tojson }}'

TEMPLATES = {
    "hermes": _chatml(
        _THINK, _each_call(f"<tool_call>\n{_ENVELOPE}}}\n</tool_call>".replace("KEY", "arguments"), "\n")
    ),
    "qwen_xml": _chatml(
        _THINK,
        _each_call(
            "<tool_call>\n<function={{ name }}>\n{% for k, v in args.items() %}<parameter={{ k }}>\n"
            f"{_XML_VALUE}\n</parameter>\n{{% endfor %}}</function>\n</tool_call>",
            "\n",
        ),
    ),
    "glm": _chatml(_THINK, _each_call(_GLM.replace("GAP", ""))),
    "glm_in_lines": _chatml(_THINK, _each_call(_GLM.replace("GAP", "\n"), "\n")),
    "gemma4": _GEMMA_VALUE
    + _chatml(
        "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}",
        _each_call("<|tool_call>call:{{ name }}{{ value(args) }}<tool_call|>"),
    ),
    "mistral": _chatml(_MISTRAL_THOUGHT, _each_call("[TOOL_CALLS]{{ name }}[ARGS]{{ args | tojson }}")),
    "mistral_with_ids": _chatml(
        "", _each_call("[TOOL_CALLS]{{ name }}[CALL_ID]{{ c.id[-9:] }}[ARGS]{{ args | tojson }}")
    ),
    "mistral_listed": _chatml(
        "",
        "{{ '[TOOL_CALLS][' if m.tool_calls }}"
        + _each_call(_ENVELOPE.replace("KEY", "arguments") + ', "id": "abcdefghi"}', ", ")
        + "{{ ']' if m.tool_calls }}",
    ),
    "lfm2": _PYTHON_VALUE
    + _chatml(
        _THINK,
        "{{ '<|tool_call_start|>[' if m.tool_calls }}"
        + _each_call(
            "{{ name }}({% for k, v in args.items() %}{{ k }}={{ value(v) }}{{ ', ' if not loop.last }}{% endfor %})",
            ", ",
        )
        + "{{ ']<|tool_call_end|>' if m.tool_calls }}",
    ),
    "llama": _chatml("", _each_call(_ENVELOPE.replace("KEY", "parameters") + "}", "; "), "ipython{{ tools | tojson }}"),
    "harmony": (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
        "{% if m.tool_calls %}{% set call = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ call.name }}"
        "<|channel|>commentary json<|message|>{{ call.arguments | tojson }}<|call|>"
        "{% else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}"
        "<|end|>{% endif %}{% endfor %}<|start|>assistant"
    ),
}


def tokenizer_of(folder, family, markers="special"):
    """Its tokens are bytes. The family's markers are `special` tokens, `added` ones, or just `text`."""
    folder.mkdir(exist_ok=True, parents=True)
    if not (folder / "tokenizer.json").exists():
        save_tiny_tokenizer(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATES[family])
    if markers != "text":
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        names = dict.fromkeys(Tokenizer.from_folder(folder).format.markers)
        backend.add_tokens([tokenizers.AddedToken(name, special=markers == "special") for name in names])
        backend.save(str(folder / "tokenizer.json"))
    return Tokenizer.from_folder(folder)


HI = [{"role": "user", "content": "Hi"}]
EDIT = Tool(
    "edit",
    "Changes a file",
    {
        "type": "object",
        "properties": {
            "text": {"type": "string"},
            "line": {"type": "integer"},
            "dry": {"type": "boolean"},
            "tags": {"type": "array", "items": {"type": "string"}},
            "more": {"anyOf": [{"$ref": "#/$defs/More"}, {"type": "null"}]},
        },
        "$defs": {"More": {"type": "object"}},
    },
)
NOW = Tool("now")


def read(tokenizer, written, *, cuts=None, finish="stop", tools=(EDIT, NOW), **job):
    """The events of an answer that is given as text or tokens. It arrives in pieces that end after `cuts` tokens."""
    prepared = Prompter(tokenizer, 4096).chat(ChatJob(messages=HI, tools=tools, **job))
    tokens = tokenizer.encode(written, add_special_tokens=False) if isinstance(written, str) else written
    decoder = Detokenizer.of_reply(tokenizer, prepared.tokens, prepared.params)
    reader = AnswerReader(tokenizer, prepared.tokens, prepared.params)
    pieces = [Piece(decoder.push(token), token) for token in tokens if decoder.stopped is None]
    pieces.append(Piece(decoder.finish(), reply=Reply(decoder.text, tokens[: len(pieces)], finish)))
    if cuts is None:
        return reader.read(pieces[-1].reply)
    return [
        event for start, end in zip([0, *cuts], [*cuts, None], strict=True) for event in reader.push(pieces[start:end])
    ]
