"""Templates and added tokens in the styles of Qwen and Llama 3."""

import json

import pytest
import tokenizers

from support.servers import ForkedServer
from support.tiny import VOCAB_SIZE, save_tiny_model

TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<|python_tag|>"]
IDS = {tag: VOCAB_SIZE + place for place, tag in enumerate(TAGS)} | {"<|im_start|>": 257}
QWEN = (
    "{% if tools %}{{ tools | tojson }} Call in <tool_call></tool_call>.{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if opens %}<think>\n{% endif %}"
)
LLAMA = "{{ tools | tojson }}{% for m in messages %}{{ 'ipython' if m.role == 'tool' }}{{ m.content }}{% endfor %}"
TOOLS = [{"type": "function", "function": {"name": "f", "strict": True, "parameters": {"properties": {}}}}]
CALL = '{"name": "f", "arguments": {}}'


@pytest.fixture(scope="module", params=[False, True], ids=["plain", "special"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagged")
    save_tiny_model(folder, vocab_size=272)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens([tokenizers.AddedToken(tag, special=request.param) for tag in TAGS])
    backend.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def qwen(folder):
    with ForkedServer(folder, folder / "qwen.log", "--chat-template", QWEN) as server:
        yield server


def writing(*parts, **extra):
    grammar = " ".join(f"<[{IDS[part]}]>" if part in IDS else json.dumps(part) for part in parts)
    return {"extra_body": {"structured_outputs": {"grammar": f"start: {grammar}"}, **extra}}


def ask(server, **options):
    """The reasoning, content and calls of a whole reply, which the client's own accumulation must match."""
    options |= {"model": server.name, "messages": [{"role": "user", "content": "Hi"}], "seed": 1}
    whole = server.client.chat.completions.create(**options)
    with server.client.chat.completions.stream(**options) as stream:
        streamed = stream.get_final_completion()
    ours, theirs = (
        [
            (
                getattr(choice.message, "reasoning_content", ""),
                choice.message.content or "",
                [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()],
                choice.logprobs and choice.logprobs.content,
            )
            for choice in reply.choices
        ]
        for reply in (whole, streamed)
    )
    assert ours == theirs
    return ours[0][:3]


def test_tags_that_are_single_tokens(qwen):
    call = ("<tool_call>", f"\n{CALL}\n", "</tool_call>")
    text = writing("<think>", "\nHm.\n", "</think>", "\n\nSo.\n", *call, "\n", *call)
    assert ask(qwen, tools=TOOLS, **text) == ("Hm.", "So.", [("f", "{}")] * 2)
    assert ask(qwen, tools=TOOLS, tool_choice="required", parallel_tool_calls=False) == ("", "", [("f", "{}")])


def test_a_required_call_follows_reasoning_that_the_prompt_opened(qwen):
    options = {"logit_bias": {"97": 100, IDS["</think>"]: 80}, "frequency_penalty": 2}
    options["extra_body"] = {"chat_template_kwargs": {"opens": True}}
    thought, *rest = ask(qwen, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "f"}}, **options)
    assert (set(thought), rest) == ({"a"}, ["", [("f", "{}")]])


def test_other_special_tokens_stay_hidden(qwen):
    parts = ("<think>", "Hm.", "</think>", "a", "<|im_start|>", "b")
    assert ask(qwen, **writing(*parts)) == ("Hm.", "ab", [])
    assert ask(qwen, **writing(*parts), stop="a!") == ("Hm.", "ab", [])
    assert ask(qwen, **writing(*parts, skip_special_tokens=False)) == ("Hm.", "a<|im_start|>b", [])


def test_the_client_accumulates_several_choices(qwen):
    assert ask(qwen, n=3, logprobs=True, **writing("abc")) == ("", "abc", [])


def test_llamas_calls(folder):
    with ForkedServer(folder, folder / "llama.log", "--chat-template", LLAMA) as llama:
        text = writing("<|python_tag|>", CALL.replace("arguments", "parameters"))
        assert ask(llama, tools=TOOLS, **text) == ask(llama, tools=TOOLS, tool_choice="required")
        assert ask(llama, tools=TOOLS, **text) == ("", "", [("f", "{}")])
