"""A real mixture of experts. It takes 2.7 GB to download, so only `make test-real` runs this."""

import pytest
import torch
import transformers

from sooner import LLM, SamplingParams
from sooner.cli.main import execute

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "Translate to French: The library opens at nine, and it stays open until six.",
]


def test_float32_gives_the_greedy_text_of_transformers():
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    with LLM(MODEL, weights="float32", kv_cache_gb=0.5) as llm:
        replies = llm.chat(chats, SamplingParams(temperature=0, max_tokens=48))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for chat, reply in zip(chats, replies, strict=True):
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        [expected] = model.generate(**inputs, do_sample=False, max_new_tokens=48).tolist()
        assert reply.prompt_token_ids + reply.token_ids == expected


@pytest.mark.parametrize("weights", ["auto", "int8", "int4"])
def test_it_passes_the_check(weights, capsys):
    assert execute(["check", MODEL, "--weights", weights, "--max-tokens", "32"]) == 0
    assert capsys.readouterr().out.count("same text and logprobs") == 4
