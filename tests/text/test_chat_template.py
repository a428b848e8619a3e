import json

import pytest
from openai.types.chat import ChatCompletionMessage
from transformers import AutoTokenizer

from sooner.errors import RequestError
from sooner.text.chat_template import ChatTemplate
from sooner.text.tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "wéather", "description": "<b> & 'c'"}}]
NAMED = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
EVERY_FEATURE = """\
{% set state = namespace(count=0) %}
{{ strftime_now('%Y') | length }} {{ eos_token }} {{ bos_token }} {{ documents is none }} {{ enable_thinking }}
{{ tools | tojson }} {{ tools | tojson(indent=2) }} {{ dict.fromkeys('aba') | list }} {{ dict(a=1) }}
{% for message in messages %}
    {% if message.is_hidden %}{% continue %}{% endif %}
    {% set state.count = state.count + 1 %}
    {% generation %}
  {{ loop.index }} {{ message.content }} {{ message.reasoning_content }} {{ message.thinking }}
    {% endgeneration %}
{% endfor %}
{{ state.count }}{% if add_generation_prompt %}>{% endif %}
"""


def render(source, messages=HELLO, **variables):
    return ChatTemplate({"default": source}, {}).render(messages, **variables)


@pytest.mark.parametrize("variables", [{}, {"tools": TOOLS, "enable_thinking": False, "add_generation_prompt": False}])
def test_renders_as_transformers_does(byte_folder, variables):
    (byte_folder / "chat_template.jinja").write_text(EVERY_FEATURE)
    messages = [
        {"role": "system", "content": "x", "is_hidden": True},
        *HELLO,
        {"role": "assistant", "content": "<", "reasoning": "hm"},
    ]
    expected = AutoTokenizer.from_pretrained(byte_folder).apply_chat_template(
        messages, tokenize=False, **{"add_generation_prompt": True} | variables
    )
    tokenizer = Tokenizer.from_folder(byte_folder)
    assert tokenizer.decode(tokenizer.encode_chat(messages, **variables), skip_special_tokens=False) == expected


@pytest.mark.parametrize(
    ("files", "with_tools"),
    [
        ({"tokenizer_config.json": {"chat_template": "plain"}}, "plain"),
        ({"tokenizer_config.json": {"chat_template": NAMED}}, "tools"),
        ({"chat_template.json": {"chat_template": "plain"}}, "plain"),
        ({"chat_template.jinja": "\ufeffplain", "tokenizer_config.json": {"chat_template": NAMED}}, "plain"),
        ({"chat_template.jinja": "plain", "additional_chat_templates/tool_use.jinja": "tools"}, "tools"),
    ],
)
def test_finds_templates_wherever_they_are_stored(byte_folder, files, with_tools):
    (byte_folder / "chat_template.jinja").unlink()
    (byte_folder / "additional_chat_templates").mkdir()
    for name, content in files.items():
        (byte_folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    tokenizer = Tokenizer.from_folder(byte_folder)
    assert tokenizer.has_chat_template
    assert tokenizer.decode(tokenizer.encode_chat(HELLO)) == "plain"
    assert tokenizer.decode(tokenizer.encode_chat(HELLO, tools=TOOLS)) == with_tools


def test_no_template(byte_folder):
    (byte_folder / "chat_template.jinja").unlink()
    tokenizer = Tokenizer.from_folder(byte_folder)
    assert not tokenizer.has_chat_template
    with pytest.raises(RequestError, match="no chat template"):
        tokenizer.encode_chat(HELLO)


def test_content_becomes_text():
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "tool_calls": TOOLS},
        {"role": "ipython", "content": "c"},
    ]
    assert render("{# 'ipython' #}{{ messages | join('|', attribute='content') }}", messages) == "a\nb||c"
    assert messages[1]["content"] is None


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "non-empty list"),
        ("Hello", "non-empty list"),
        ([*HELLO, "Hello"], "message 2 has no role"),
        ([{"role": "User", "content": "a"}], "did you mean 'user'"),
        ([{"role": "user"}], "must be text"),
        ([{"role": "user", "content": 3}], "not int"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}], "part that is not text"),
    ],
)
def test_bad_messages(messages, cause):
    with pytest.raises(RequestError, match=cause):
        render("", messages)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('Roles must\\nalternate') }}", "Roles must alternate"),
        ("\n{% if %}", "broken at line 2"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ dict.clear(messages[0]) }}", "unsafe"),
        ("{{ 1 + 'a' }}", "refused these messages"),
    ],
)
def test_failing_templates(source, cause):
    with pytest.raises(RequestError, match=cause):
        render(source)


def test_a_namespace_carries_no_hooks():
    assert render("{{ namespace(__html__=1) is escaped }}") == "False"


@pytest.mark.parametrize("content", ["m.content", "m.content | trim"])
def test_a_message_is_continued_as_in_transformers(byte_folder, content):
    (byte_folder / "chat_template.jinja").write_text("{% for m in messages %}<{{ " + content + " }}>{% endfor %}")
    messages, options = [*HELLO, {"role": "assistant", "content": "Well, "}], {"continue_final_message": True}
    expected = AutoTokenizer.from_pretrained(byte_folder).apply_chat_template(messages, tokenize=False, **options)
    assert Tokenizer.from_folder(byte_folder).chat_prompt(messages, options).text == expected


def test_openais_messages_and_roles():
    messages = [{"role": "developer", "content": "a"}, ChatCompletionMessage(role="assistant", content="b")]
    assert render("By a developer: {{ messages | join(' ', 'role') }}", messages) == "By a developer: system assistant"
