import json

import pytest

from sooner.bench.trace_scoring import replay as replay_traces
from sooner.drafters.suffix import SuffixDrafter
from support.tiny import VOCAB_SIZE

TEXT = "The quick brown fox jumps over a lazy dog."
TRACES = [
    {"category": "twice", "prompt": "1", "response": TEXT},
    {"category": "once", "prompt": "2", "response": TEXT},
    {"category": "twice", "prompt": "3", "response": TEXT},
]


@pytest.fixture
def replay(sooner, model, tmp_path):
    def invoke(*arguments, entries=TRACES):
        (path := tmp_path / "traces.jsonl").write_text("\n".join(map(json.dumps, entries)))
        return sooner("replay", path, "--tokenizer", model, *arguments)

    return invoke


def test_the_default_is_suffix_with_a_fresh_cache_for_each_category(replay):
    traces = [(trace["category"], trace["prompt"].encode(), trace["response"].encode()) for trace in TRACES]
    expected = {
        category: {"tokens_per_step": score.tokens_per_step, "drafted_per_step": score.drafted_per_step}
        for category, score in replay_traces(traces, SuffixDrafter, VOCAB_SIZE).items()
    }
    assert replay("--json").objects == replay("--json", "--draft", "auto").objects == [expected]
    assert expected["twice"]["tokens_per_step"] > 1.5 > expected["once"]["tokens_per_step"]
    assert replay().out.splitlines()[1].split()[:3] == ["twice", "2", "84"]


def test_drafters_combine_within_the_limit(replay):
    entries = [*TRACES, {"category": "twice", "prompt": "ABCDEFGHIJKLMNOP", "response": "ABCDEFGHIJKLMNOP"}]

    def score(*drafts, limit=32):
        flags = [word for draft in drafts for word in ("--draft", draft)]
        return replay("--json", "--draft-tokens", limit, *flags, entries=entries).objects[0]["twice"]

    assert score("ngram", "suffix")["tokens_per_step"] > score("ngram")["tokens_per_step"] > 1
    assert 0 < score("ngram", "suffix", limit=1)["drafted_per_step"] <= 1
    assert score("none") == {"tokens_per_step": 1, "drafted_per_step": 0}


def test_a_corpus_serves_every_category(replay, tmp_path):
    (corpus := tmp_path / "corpus.txt").write_text(TEXT)
    [scores] = replay("--json", "--draft", f"suffix:corpus={corpus}").objects
    assert min(score["tokens_per_step"] for score in scores.values()) > 3


def test_an_entrys_prediction_and_salt_apply(replay):
    def tokens_per_step(*extras, draft="auto"):
        entries = [{"prompt": "1", "response": TEXT} | extra for extra in extras]
        return replay("--json", "--draft", draft, entries=entries).objects[0]["all"]["tokens_per_step"]

    assert tokens_per_step({"prediction": TEXT}, draft="prediction") > 5
    assert tokens_per_step({"cache_salt": "a"}, {"cache_salt": "a"}) > 1.5
    assert tokens_per_step({"cache_salt": "a"}, {"cache_salt": "b"}) < 1.2
    replay(entries=[TRACES[0] | {"prediction": [9999]}]).assert_refused("line 1", "prediction holds")
    replay(entries=[TRACES[0] | {"cache_salt": 5}]).assert_refused("line 1", "cache_salt")


def test_conversations(replay):
    question, answer = {"role": "user", "content": TEXT}, {"role": "assistant", "content": TEXT}
    [scores] = replay("--json", entries=[{"messages": [question, answer]}]).objects
    assert scores["all"]["tokens_per_step"] > 3
    assert replay("--json", entries=[{"messages": [question], "response": TEXT}]).objects == [scores]


def test_refusals(replay, model):
    replay("--draft", "auto", "--draft", "recycle").assert_refused("'recycle' needs a running model")
    replay("--draft", model).assert_refused(model.name, "needs a running model")
    replay("--draft-tokens", -1).assert_refused("draft_tokens")
    replay(entries=[TRACES[0], {"prompt": "a"}]).assert_refused("line 2", "no response")
    replay(entries=[{"prompt": [9999], "response": "a"}]).assert_refused("line 1", "9999")
