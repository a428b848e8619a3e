"""Requests that agents and editors send, on the 135M with other families' templates and markers.

A grammar or a bias only scripts what the model writes.
"""

import json
import re
import warnings
from contextlib import ExitStack, closing

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from sooner.loading.assembly import assemble
from sooner.loading.sharing import Sharing
from sooner.options import Options
from sooner.server.app import Service
from sooner.server.settings import ServerSettings

with warnings.catch_warnings(action="ignore"):
    from starlette.testclient import TestClient

ASK = {"role": "user", "content": "Is it raining in Bergen?"}
CITY = {"type": "object", "properties": {"city": {"enum": ["Bergen", "Lima"]}}, "required": ["city"]}
BERGEN = ("weather", {"city": "Bergen"})
HERMES_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Bergen"}}\n</tool_call>'

TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
HERMES = "{% if tools %}Use <tool_call></tool_call> for {{ tools | tojson }}\n{% endif %}" + TURNS
QWEN = (HERMES + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}", "qwen")
LLAMA = (
    "{% if tools %}ipython answers {{ tools | tojson }}{% endif %}{% for m in messages if m.tool_calls and "
    "m.tool_calls | length > 1 %}{{ raise_exception('one call') }}{% endfor %}" + TURNS,
)
MISTRAL = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}[INST]{% if m.reasoning_content %}[THINK]"
    "{{ m.reasoning_content }}[/THINK]{% endif %}{{ m.content }}[/INST]{% for c in m.tool_calls or [] %}[TOOL_CALLS]"
    "{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}",
    "mistral",
)
HARMONY = (
    "{% for m in messages %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>"
    "{{ m.content }}<|end|>{% endfor %}<|start|>assistant",
    "harmony",
)
RENAMED = {
    "qwen": ["<think>", "</think>", "<tool_call>", "</tool_call>"],
    "mistral": ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"],
    "harmony": ["<|channel|>", "<|message|>", "<|end|>", "<|start|>"],
}
"""Tokens 3 to 6."""


def save_tokenizer(kind, smollm, folder):
    stored = json.loads((smollm / "tokenizer.json").read_text())
    for token, name in enumerate(RENAMED.get(kind, ()), 3):
        added, vocabulary = stored["added_tokens"][token], stored["model"]["vocab"]
        vocabulary[name] = vocabulary.pop(added["content"])
        added |= {"content": name, "special": kind != "qwen"}
    backend = tokenizers.Tokenizer.from_str(json.dumps(stored))
    if kind == "bos":
        backend.post_processor = processors.TemplateProcessing("<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    if kind == "sentencepiece":
        pieces = [
            "<unk>",
            "<|im_start|>",
            "<|im_end|>",
            *(f"<0x{byte:02X}>" for byte in range(256)),
            *"▁Hi",
            "▁H",
            "▁Hi",
        ]
        backend = tokenizers.Tokenizer(
            models.BPE({one: at for at, one in enumerate(pieces)}, [("▁", "H"), ("▁H", "i")], byte_fallback=True)
        )
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(left=1)]
        )
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}')
    return folder


class Api:
    def __init__(self, client):
        self.post = client.post

    def get(self, route, **body):
        response = self.post(route, content=json.dumps(body), headers={"Content-Type": "application/json"})
        assert response.status_code == 200, response.text
        return response.json()

    def chat(self, *messages, **body):
        return self.get("/v1/chat/completions", messages=messages or [ASK], **{"seed": 1, "max_tokens": 99} | body)

    def answer(self, **body):
        """The reasoning, the content and the calls."""
        message = self.chat(**body)["choices"][0]["message"]
        calls = [call["function"] for call in message.get("tool_calls", ())]
        described = [(call["name"], json.loads(call["arguments"])) for call in calls]
        return message.get("reasoning_content", ""), message["content"] or "", described

    def prompt(self, *messages, **body):
        tokens = self.chat(*messages, **body, max_tokens=1, return_token_ids=True)["prompt_token_ids"]
        return self.get("/detokenize", tokens=tokens)["prompt"]


@pytest.fixture(scope="module")
def serve(smollm_folder, tmp_path_factory):
    made, sharing = {}, Sharing()

    def start(template=None, tokenizer=None, max_model_len=1024):
        if (key := (template, tokenizer, max_model_len)) not in made:
            folder = tokenizer and save_tokenizer(tokenizer, smollm_folder, tmp_path_factory.mktemp("tokenizer"))
            options = {"chat_template": template, "tokenizer": folder, "max_model_len": max_model_len}
            options |= {"threads": 1, "kv_cache_gb": 0.05, "weights": "int8", "progress": False}
            loaded = stack.enter_context(closing(assemble(smollm_folder, Options(**options), sharing)))
            service = Service(loaded.engine, loaded.default_params, ServerSettings(model_names=["m"]), None)
            stack.enter_context(closing(service))
            made[key] = Api(stack.enter_context(TestClient(service.app)))
        return made[key]

    with ExitStack() as stack:
        yield start


def tool(name="weather", **function):
    return {"type": "function", "function": {"name": name, "description": "Look it up", **function}}


WEATHER = [tool(parameters=CITY)]


def calling(*cities):
    calls = [
        {"id": f"call_{number}", "function": {"name": "weather", "arguments": json.dumps({"city": city})}}
        for number, city in enumerate(cities)
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def result(content, number=0):
    return {"role": "tool", "tool_call_id": f"call_{number}", "content": content}


def writing(text):
    return {"structured_outputs": {"choice": [text]}}


def following(grammar):
    return {"structured_outputs": {"grammar": f"start: {grammar}"}}


def in_schema(*texts):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": texts}}}}


def refusing(condition):
    return "{% for m in messages %}{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}{% endfor %}" + TURNS


@pytest.mark.parametrize(
    ("route", "field"), [("chat/completions", "messages"), ("completions", "prompt"), ("responses", "input")]
)
def test_a_context_overflow_is_recognisable(serve, route, field):
    text = "1 2 3 " * 20
    body = {field: [{"role": "user", "content": text}] if field == "messages" else text}
    response = serve(max_model_len=64).post(f"/v1/{route}", json=body)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert "maximum context length" in response.json()["error"]["message"]


def test_system_and_developer_messages_with_a_system_first_template(serve):
    instructions = {"role": "system", "content": "Be kind."}, {"role": "developer", "content": "Be brief."}
    prompt = serve(refusing("m.role == 'system' and not loop.first")).prompt(*instructions, ASK)
    assert prompt.index("Be kind.") < prompt.index("Be brief.")


def test_tools_leave_a_developer_message_in_the_prompt(serve):
    template = TURNS.replace("<|im_start|>{{", "{% if loop.first or m.role not in ('system', 'developer') %}{{", 1)
    api = serve(template.replace("{% endfor %}", "{% endif %}{% endfor %}"))
    prompt = api.prompt({"role": "developer", "content": "Answer in French."}, ASK, tools=WEATHER)
    assert ("Answer in French." in prompt, "Look it up" in prompt) == (True, True)


def test_tools_with_a_template_that_has_no_system_role(serve):
    assert "Look it up" in serve(refusing("m.role == 'system'")).prompt(tools=WEATHER)


def test_a_user_message_after_a_result_with_alternating_roles(serve):
    api = serve(refusing("m.role == 'user' and not loop.first and loop.previtem.role in ('user', 'tool')"))
    prompt = api.prompt(ASK, calling("Bergen"), result("Cancelled."), ASK | {"content": "Try Lima."}, tools=WEATHER)
    assert prompt.index("Cancelled.") < prompt.index("Try Lima.")


def test_two_calls_in_the_history_with_a_one_call_template(serve):
    prompt = serve(*LLAMA).prompt(ASK, calling("Oslo", "Quito"), result("Rain."), result("Sun.", 1), tools=WEATHER)
    assert prompt.index("Oslo") < prompt.index("Rain.") < prompt.index("Sun.") > prompt.index("Quito")


def test_a_tool_without_parameters_and_a_template_that_reads_them(serve):
    listed = "{{ t.function.name }}({{ t.function.parameters.properties | join(', ') }})"
    api = serve("{% for t in tools or [] %}Use <tool_call> for " + listed + "{% endfor %}" + TURNS)
    assert "for now()" in api.prompt(tools=[tool("now")])


def test_a_look_ahead_in_a_tool_that_is_not_strict(serve):
    address = {"type": "string", "maxLength": 20, "pattern": r"^(?!\.)[a-z.]+@example\.com$"}
    tools = [tool("send", parameters={"type": "object", "properties": {"to": address}, "required": ["to"]})]
    [(name, arguments)] = serve().answer(tools=tools, tool_choice="required", parallel_tool_calls=False)[2]
    assert (name, list(arguments)) == ("send", ["to"])


def test_schema_text_that_spells_an_added_token(serve):
    assert serve(*QWEN).answer(**in_schema("the <think> tag"), temperature=0)[1] == '"the <think> tag"'


BROKEN = HERMES_CALL.replace('{"city": "Bergen"}', "{city}")
XML = "<tool_call>\n<function=weather>\n<parameter=city>\nBergen\n</parameter>\n</function>\n</tool_call>"
CODER = (HERMES.replace("</tool_call>", "<function=F><parameter=K>"),)
SCRIPTED = {
    "a broken call hides no later one": ((), writing(f"{BROKEN}\n{HERMES_CALL}"), ("", BROKEN, [BERGEN])),
    "text after Llama's call": (
        LLAMA,
        writing('{"name": "weather", "parameters": {"city": "Bergen"}}\n\nIs that all?'),
        ("", "Is that all?", [BERGEN]),
    ),
    "empty arguments": ((), writing(BROKEN.replace("{city}", '""')), ("", "", [("weather", {})])),
    "a call in unclosed reasoning": ((), writing(f"<think>\nLook.\n{HERMES_CALL}"), ("Look.", "", [BERGEN])),
    "Qwen3-Coder's call": (CODER, writing(XML), ("", "", [BERGEN])),
    "Mistral's call": (MISTRAL, following(r'<[3]> "weather" <[4]> "{\"city\": \"Bergen\"}"'), ("", "", [BERGEN])),
    "Mistral's reasoning": (MISTRAL, following('<[5]> "Often." <[6]> "Yes."'), ("Often.", "Yes.", [])),
    "gpt-oss's channels": (
        HARMONY,
        following('<[3]> "analysis" <[4]> "Often." <[5]> <[6]> "assistant" <[3]> "final" <[4]> "Yes."'),
        ("Often.", "Yes.", []),
    ),
    "a stop string in reasoning": (
        (),
        writing("<think>\nRain is likely.\n</think>\nYes. Rain again.") | {"stop": ["Rain"]},
        ("Rain is likely.", "Yes. ", []),
    ),
}


@pytest.mark.parametrize(("setup", "body", "expected"), SCRIPTED.values(), ids=SCRIPTED)
def test_an_answer_is_told_apart(serve, setup, body, expected):
    assert serve(*setup).answer(**body, tools=WEATHER if expected[2] else []) == expected


def test_a_schema_leaves_thinking_on(serve):
    once_each = {"logit_bias": {"3": 300, "5196": 200, "4": 100}, "repetition_penalty": 1000}
    reasoning, content, _ = serve(*QWEN).answer(**in_schema("yes", "no"), **once_each, enable_thinking=True)
    assert (reasoning, json.loads(content) in ("yes", "no")) == ("maybe", True)


def test_a_required_call_is_not_lost_to_an_end_within_reasoning(serve):
    api = serve(HERMES + "<think>\n", "qwen")
    [(name, _)] = api.answer(tools=WEATHER, tool_choice="required", logit_bias={"2": 100, "4": 50})[2]
    assert name == "weather"


def test_enable_thinking_at_the_top_level(serve):
    assert serve(*QWEN).prompt(enable_thinking=False).endswith("<think>\n\n</think>\n\n")


def test_tool_choice_none_keeps_the_calls_tag_out(serve):
    api, body = serve(*QWEN), {"tools": WEATHER, "tool_choice": "none"}
    assert "<tool_call>" not in api.answer(**body, logit_bias={"5": 100}, max_tokens=2)[1]
    assert "Look it up" in api.prompt(**body)


def test_byte_tokens_have_keys_of_their_own(serve):
    scores = serve().get("/v1/completions", prompt="龍龍", echo=True, max_tokens=0, logprobs=5)["choices"][0][
        "logprobs"
    ]
    assert scores["tokens"][0].startswith(r"bytes:\xe9")
    for token, own, top in [*zip(scores["tokens"], scores["token_logprobs"], scores["top_logprobs"], strict=True)][1:]:
        assert (len(top) in (5, 6), top[token]) == (True, own)


def test_text_offset_after_a_character_of_several_tokens(serve):
    reply = serve().get("/v1/completions", prompt="Write:", **writing("龍 then rain"), logprobs=0, temperature=0)
    scores = reply["choices"][0]["logprobs"]
    assert scores["text_offset"][scores["tokens"].index(" then")] == 1


def test_a_stream_shows_a_call_while_it_is_written(serve):
    story = {"type": "object", "properties": {"text": {"type": "string", "minLength": 3000}}, "required": ["text"]}
    body = {"messages": [ASK], "tools": [tool("write", parameters=story)], "tool_choice": "required"}
    stream = serve().post("/v1/chat/completions", json=body | {"max_tokens": 45, "seed": 1, "stream": True}).text
    choices = [event["choices"][0] for event in map(json.loads, re.findall("^data: ({.*)", stream, re.M))]
    parts = [call["function"]["arguments"] for one in choices for call in one["delta"].get("tool_calls", ())]
    assert ("".join(parts)[:10], choices[-1]["finish_reason"]) == ('{"text": "', "length")


def test_top_p_0(serve):
    assert serve().answer(top_p=0, max_tokens=5) == serve().answer(temperature=0, max_tokens=5)


def test_a_refusal_part_in_an_assistants_message(serve):
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "I cannot say."}]}
    assert "assistant\nI cannot say." in serve().prompt(ASK, refusal, ASK)


def test_half_an_emoji_in_a_result(serve):
    assert "Rain \ufffd" in serve().prompt(ASK, calling("Bergen"), result("Rain \ud83c"), tools=WEATHER)


def test_a_prompt_that_has_a_bos_gets_no_second(serve):
    for prompt in ("<|im_start|>user", "user"):
        reply = serve(TURNS, "bos").get("/v1/completions", prompt=prompt, max_tokens=1, return_token_ids=True)
        assert reply["choices"][0]["prompt_token_ids"] == [1, 4093]


@pytest.mark.parametrize("tools", [[], [tool(strict=True)]], ids=["free", "strict tools"])
def test_a_chats_answer_loses_sentencepieces_first_space(serve, tools):
    api = serve("[INST] {{ messages[0].content }} [/INST]", "sentencepiece")
    assert api.answer(temperature=0, max_tokens=2, logit_bias={"263": 100}, tools=tools)[1] == "Hi Hi"
