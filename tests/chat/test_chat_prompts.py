"""The prompts that the server and input files share."""

import pytest

from sooner import SamplingParams
from sooner.chat.prompter import Prompter
from sooner.chat.protocol import ChatRequest
from sooner.text.tokenizer import Tokenizer

HI = {"role": "user", "content": "Hi"}
TEMPLATE = "{{ enable_thinking | default('unset') }}{% for message in messages %}|{{ message.content }}{% endfor %}"


@pytest.fixture(scope="module")
def render(model):
    prompter = Prompter(Tokenizer.from_folder(model).with_template(TEMPLATE), 512)
    return lambda **body: prompter.render(ChatRequest.model_validate(body).to_job(SamplingParams()))[1].text


@pytest.mark.parametrize(
    ("options", "thinking"),
    [
        ({}, "unset"),
        ({"reasoning_effort": "high"}, True),
        ({"reasoning_effort": "none"}, False),
        ({"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}}, False),
    ],
)
def test_reasoning_effort_switches_thinking(render, options, thinking):
    assert render(messages=[HI], **options) == f"{thinking}|Hi"


@pytest.mark.parametrize(
    "refusal", [{"content": [{"type": "refusal", "refusal": "No"}]}, {"content": None, "refusal": "No"}]
)
def test_an_earlier_refusal_is_the_assistants_text(render, refusal):
    assert render(messages=[HI, {"role": "assistant", **refusal}, HI]) == "unset|Hi|No|Hi"
