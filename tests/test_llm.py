import gc
import itertools
import json
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from sooner import LLM, OptionError, Reply, RequestError, SamplingParams, SoonerError
from sooner.library.orders import READ_AHEAD_BATCHES
from support.tiny import save_tiny_model

PARAMS = SamplingParams(seed=1, max_tokens=40, ignore_eos=True)
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def llm(model):
    with LLM(model, threads=1, max_batch=4) as llm:
        yield llm


def texts(replies):
    return [reply.text for reply in replies]


def holds_nothing(llm):
    pool = llm._engine.scheduler.paging.pool
    return llm._engine.is_idle and pool.available == pool.size


def test_every_form_of_a_prompt_gives_the_same_reply(llm):
    [text] = texts(llm.generate("Hi", PARAMS))
    assert texts(llm.generate([72, 105], PARAMS)) == texts(llm.generate(np.array([72, 105]), PARAMS)) == [text]
    assert texts(llm.generate(iter(["Hi", [72, 105]]), PARAMS)) == [text, text]
    assert llm.generate([]) == []


def test_chat_applies_the_template(llm):
    expected = texts(llm.generate("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", PARAMS))
    assert texts(llm.chat(HI, PARAMS)) == expected
    assert texts(llm.chat([HI, HI], PARAMS)) == expected * 2
    assert ["".join(llm.stream(HI, PARAMS))] == expected


def test_the_pieces_add_up_to_the_reply(llm):
    *pieces, last = llm.stream("Hi", PARAMS)
    assert not any(piece.reply for piece in pieces)
    assert "".join([*pieces, last]) == last.reply.text
    assert [piece.token_id for piece in (*pieces, last)] == llm.generate("Hi", PARAMS)[0].token_ids


def test_a_lone_prompt_raises_and_a_listed_one_fails_alone(llm):
    with pytest.raises(RequestError, match="600 tokens"):
        llm.generate("x" * 600, PARAMS)
    with pytest.raises(RequestError, match="600 tokens"):
        llm.stream("x" * 600, PARAMS)
    replies = llm.generate(["x" * 600, "Hi", ""], PARAMS)
    assert [reply.finish_reason for reply in replies] == ["error", "length", "error"]


def test_a_prompt_of_the_wrong_kind_raises(llm):
    with pytest.raises(RequestError, match="use chat"):
        llm.generate([{"role": "user", "content": "Hi"}], PARAMS)
    with pytest.raises(RequestError, match="role"):
        llm.chat([{"content": "Hi"}], PARAMS)
    with pytest.raises(RequestError, match="not bytes"):
        llm.stream(b"Hi", PARAMS)


def test_params_for_each_prompt(llm):
    params = [replace(PARAMS, max_tokens=count) for count in (3, 5)]
    assert [len(reply.token_ids) for reply in llm.generate(["a", "b"], params)] == [3, 5]
    with pytest.raises(OptionError, match="2 SamplingParams for 3 prompts"):
        llm.generate(["a", "b", "c"], params)


def test_a_misspelled_option(model):
    with pytest.raises(OptionError, match="did you mean 'threads'"):
        LLM(model, thread=1)


def test_generate_each_keeps_order_and_failures(llm):
    passed_on = Reply(error="unreadable")
    replies = list(llm.generate_each([("a", PARAMS), passed_on, ("", PARAMS), (HI, PARAMS)]))
    assert texts(replies[::3]) == texts(llm.generate("a", PARAMS) + llm.chat(HI, PARAMS))
    assert replies[1] is passed_on
    assert "empty" in replies[2].error


def test_generate_each_reads_a_bounded_way_ahead(llm):
    read = itertools.count()
    replies = llm.generate_each((f"{next(read)}", replace(PARAMS, max_tokens=2)) for _ in range(1000))
    assert len(list(itertools.islice(replies, 50))) == 50
    assert 50 < next(read) <= 50 + 4 * READ_AHEAD_BATCHES
    replies.close()
    assert holds_nothing(llm)


def test_threads_share_one(llm):
    prompts = [f"prompt {number}" for number in range(8)]
    with ThreadPoolExecutor(6) as threads:
        shared = list(threads.map(lambda prompt: "".join(llm.stream(prompt, PARAMS)), prompts))
    assert shared == texts(llm.generate(prompts, PARAMS))
    assert holds_nothing(llm)


def test_two_interleaved_streams(llm):
    pairs = list(zip(llm.stream("a", PARAMS), llm.stream("b", PARAMS), strict=True))
    assert ["".join(pieces) for pieces in zip(*pairs, strict=True)] == texts(llm.generate(["a", "b"], PARAMS))


def test_abandoning_a_stream_frees_its_pages(llm):
    stream = llm.stream("a", PARAMS)
    next(stream)
    assert not holds_nothing(llm)
    del stream
    assert holds_nothing(llm)


def test_an_interrupted_step_leaves_it_usable(llm, monkeypatch):
    def interrupt(paths):
        raise KeyboardInterrupt

    prompt = "A prompt that fills more than one page of the cache."
    expected = texts(llm.generate(prompt, PARAMS))
    bystander = llm.stream("b", PARAMS)
    next(bystander)
    with monkeypatch.context() as patch:
        patch.setattr(llm._engine.model, "keep", interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(prompt, PARAMS)
    with pytest.raises(RequestError, match="interrupted"):
        list(bystander)
    assert holds_nothing(llm)
    assert texts(llm.generate(prompt, PARAMS)) == expected


def test_close(llm):
    stream = llm.stream("a", PARAMS)
    next(stream)
    llm.close()
    llm.close()
    for use in (lambda: llm.generate("a"), lambda: list(stream)):
        with pytest.raises(SoonerError, match="closed"):
            use()


def test_generation_config_gives_defaults_and_end_tokens(llm, model, tmp_path):
    tokens = llm.generate("Hi", replace(PARAMS, temperature=0))[0].token_ids
    folder = shutil.copytree(model, tmp_path / "model")
    config = {"do_sample": False, "top_p": 0.9, "eos_token_id": [257, tokens[5]]}
    (folder / "generation_config.json").write_text(json.dumps(config))
    with LLM(folder, threads=1) as configured:
        assert configured.default_params == SamplingParams(temperature=0, top_p=0.9)
        [reply] = configured.generate("Hi")
    assert (reply.token_ids, reply.finish_reason) == (tokens[: tokens.index(tokens[5]) + 1], "stop")


def test_a_llama_with_a_setting_that_is_not_native_runs_through_transformers(tmp_path):
    module = save_tiny_model(tmp_path, hidden_act="gelu")
    with LLM(tmp_path, threads=1) as llm:
        assert "transformers" in llm.settings
        [reply] = llm.generate([1, 2, 3], SamplingParams(temperature=0, max_tokens=8))
    assert reply.token_ids == module.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=8)[0, 3:].tolist()


def test_closing_frees_the_model_without_a_collection(model):
    llm = LLM(model, threads=1, draft=model)
    llm.generate("Hi", SamplingParams(max_tokens=5))
    decoder = weakref.ref(llm._engine.model)
    gc.disable()
    try:
        llm.close()
        assert decoder() is None
    finally:
        gc.enable()
