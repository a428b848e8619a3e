"""A prompt is scored once, and logprobs are small but read like lists."""

import copy
import json
import pickle
import tracemalloc
from dataclasses import replace

import pytest

from sooner import LLM, SamplingParams
from sooner.engine import commit
from sooner.engine.call import Call

PROMPT = list(range(100))
SCORED = SamplingParams(n=6, seed=1, max_tokens=3, logprobs=2, prompt_logprobs=20)


@pytest.fixture(scope="module")
def llm(tiny_folder):
    with LLM(tiny_folder, threads=1, chunk_size=32, kv_cache_gb=0.05, draft="none", progress=False) as llm:
        yield llm


@pytest.mark.parametrize("how", ["n", "jobs"])
def test_a_prompt_is_scored_once(llm, monkeypatch, how):
    alone = [llm.generate(PROMPT, one)[0] for one in SCORED.split()]
    rows, score = [], commit.score_tokens
    monkeypatch.setattr(commit, "score_tokens", lambda *given: rows.extend(given[2]) or score(*given))
    replies = llm.generate(PROMPT, SCORED) if how == "n" else llm.generate_each((PROMPT, one) for one in SCORED.split())
    assert [replace(reply, stats=None) for reply in replies] == [replace(reply, stats=None) for reply in alone]
    assert len(rows) == len(PROMPT) - 1 + 6 * 3


def test_other_prompts_and_counts_are_not_shared(llm):
    one = replace(SCORED, n=1)
    jobs = [(PROMPT, one), (PROMPT, replace(one, prompt_logprobs=1)), (PROMPT[::-1], replace(one, prompt_logprobs=1))]
    together = [reply.prompt_logprobs for reply in llm.generate_each(jobs)]
    assert together == [llm.generate(*job)[0].prompt_logprobs for job in jobs]


def test_another_reply_finishes_the_scoring_of_one_that_is_aborted(tiny_rig):
    rig, call = tiny_rig(chunk_size=16), Call()
    first, second = requests = [rig.engine.prepare(PROMPT, one) for one in SCORED.split()[:2]]
    for request in requests:
        request.join(call)
        rig.engine.add(request)
    rig.step()
    rig.engine.abort(first)
    rig.drain()
    assert second.reply.prompt_logprobs == rig.run([(PROMPT, second.params)])[0].prompt_logprobs


def test_they_read_like_lists(llm):
    [reply] = llm.generate(PROMPT, replace(SCORED, n=1))
    table, listed = reply.prompt_logprobs, list(reply.prompt_logprobs)
    assert (len(table), table[0], table[-1], table[2:9:3]) == (100, None, listed[99], listed[2:9:3])
    assert (listed, [None] + table, table + reply.logprobs) == (table, [None, *listed], [*listed, *reply.logprobs])  # noqa: RUF005
    assert table != listed[:-1]
    assert [next(iter(scores)) for scores in table[1:]] == PROMPT[1:]
    assert all({one.rank for one in scores.values()} >= set(range(1, 21)) for scores in table[1:])
    assert pickle.loads(pickle.dumps(reply)) == copy.deepcopy(reply) == reply
    assert json.loads(json.dumps(reply.to_dict()))["prompt_logprobs"][5]["5"]["logprob"] == table[5][5].logprob
    with pytest.raises(IndexError):
        table[100]


def test_an_unread_stream_takes_little_memory(tiny_rig):
    rig = tiny_rig()
    rig.verifier.rows = type("Forgetful", (dict,), {"__setitem__": lambda *_: None})()
    params = SamplingParams(max_tokens=400, ignore_eos=True, logprobs=20, seed=1)
    rig.run([([1], params)])
    tracemalloc.start()
    try:
        request = rig.add([1], params)
        rig.drain()
        size = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert size < 400 * 21 * 25
    assert [piece.logprobs for piece in request.pieces] == request.reply.logprobs
