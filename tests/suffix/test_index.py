import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sooner import _suffix
from sooner.drafters.suffix import SuffixIndex

TEXT = list(range(100, 400))


def draft_after(index, prompt, salt=None, **limits):
    request = object()
    index.start(request, prompt, salt)
    [tree] = index.draft([request], **limits).trees()
    index.stop(request)
    return tree


def test_a_long_match_drafts_a_long_chain():
    tree = draft_after(SuffixIndex(), TEXT + TEXT[:100], max_nodes=128)
    assert tree.tokens == TEXT[100:228]
    assert tree.parents == list(range(-1, 127))


def test_a_longer_match_is_likelier():
    probs = [draft_after(SuffixIndex(), TEXT + TEXT[:length]).probs[0] for length in (1, 2, 4, 20, 100)]
    assert probs == sorted(set(probs))
    assert probs[0] < 0.3
    assert probs[-1] > 0.98


def test_a_loop_is_drafted_beyond_the_end_of_the_text():
    assert draft_after(SuffixIndex(), [1, 2, 3] * 50, max_nodes=90).tokens == [1, 2, 3] * 30


def test_own_and_shared_text_meet_in_one_tree():
    index = SuffixIndex()
    index.preload([[1, 2, 3, 7]] * 3)
    tree = draft_after(index, [1, 2, 3, 8, 1, 2, 3], max_depth=1, min_prob=0.05)
    assert {7, 8} <= set(tree.tokens)


def test_a_copy_is_picked_up_where_it_broke_off():
    index = SuffixIndex()
    index.start(0, [*TEXT, TEXT[41], 7, TEXT[41], 7])
    index.draft([0], [TEXT[:30]])
    assert index.draft([0], [[*TEXT[30:40], 9, TEXT[41]]]).tokens[:3].tolist() == TEXT[42:45]


def test_a_draft_stops_where_most_responses_ended():
    index = SuffixIndex()
    index.preload([TEXT[:20]] * 9 + [TEXT])
    assert draft_after(index, TEXT[:15], min_prob=0.3).tokens == TEXT[15:20]


@pytest.mark.parametrize(("max_tokens", "salt", "learns"), [(999, "a", True), (999, "b", False), (0, "a", False)])
def test_estimates_learn_only_where_text_is_shared(max_tokens, salt, learns):
    index = SuffixIndex(max_tokens)
    for request in range(20):
        index.start(request, [1, 2, 3, 1, 2], "a")
        index.draft([request])
        index.extend([request], [[9]])
        index.stop(request)
    fresh = draft_after(SuffixIndex(), [4, 5, 6, 4, 5], salt).probs[0]
    assert (draft_after(index, [4, 5, 6, 4, 5], salt).probs[0] != fresh) == learns


def test_limits_are_per_request():
    index = SuffixIndex()
    for request in range(4):
        index.start(request, TEXT + TEXT[:100])
    drafts = index.draft(range(4), max_nodes=[5, 9, 9, 0], max_depth=[9, 3, 9, 9], min_prob=[0, 0, 1, 0])
    assert [len(tree) for tree in drafts.trees()] == [5, 3, 0, 0]


def test_nodes_that_do_not_pay_are_left_out():
    sizes = [len(draft_after(SuffixIndex(), TEXT + TEXT[:9], min_prob=0, node_cost=cost)) for cost in (0, 0.05, 1)]
    assert sizes[0] == 32 > sizes[1] > sizes[2]


def test_partitions_do_not_influence_each_other():
    index = SuffixIndex()
    index.preload([TEXT], "a")
    before = draft_after(index, TEXT[:5], "a")
    index.preload([[*TEXT[:5], 1]] * 500, "b")
    index.preload([[*TEXT[:5], 2]] * 500)
    assert before.tokens[0] == TEXT[5]
    assert draft_after(index, TEXT[:5], "a") == before
    assert not draft_after(index, TEXT[:5], "")


def test_an_endless_response_keeps_only_its_end():
    index = SuffixIndex(10_000)
    index.start("endless", [])
    index.extend(["endless"], [np.arange(50_000)])
    assert index.export_state()["tokens"].tolist() == list(range(40_000, 50_000))
    assert not draft_after(index, [39_990, 39_991])
    assert draft_after(index, [40_000, 40_001]).tokens[0] == 40_002


def test_asynchronous_drafts_equal_synchronous_ones():
    def run(asynchronous):
        rng = random.Random(0)
        with SuffixIndex(3000, asynchronous=asynchronous) as index:
            for request in range(16):
                index.start(request, rng.choices(range(9), k=200))
            return [index.draft(range(16), [rng.choices(range(9), k=4) for _ in range(16)]).trees() for _ in range(99)]

    drafts = run(True)
    assert any(drafts[-1])
    assert drafts == run(False)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_threads_share_a_bounded_index(asynchronous):
    def serve(thread):
        text = list(range(thread * 1000, thread * 1000 + 500))
        for _ in range(100):
            index.start(thread, text, str(thread))
            index.extend([thread], [text[:400]])
            assert index.draft([thread], [text[400:450]]).tokens[:9].tolist() == text[450:459]
            index.stop(thread)

    with SuffixIndex(10_000, asynchronous=asynchronous) as index, ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(4)))
        assert index.shared_tokens == 10_000


def test_a_failure_on_the_worker_surfaces_and_stays():
    native = _suffix.Index(100)
    native.run_in_background()
    native.stop(5)
    for call in (native.flush, native.shared_tokens, lambda: native.forget(1)):
        with pytest.raises(RuntimeError, match="request 5 is not active"):
            call()
    native.close()


def test_exit_with_work_queued_is_clean_and_needs_no_torch():
    program = """
import sys
from sooner.drafters.suffix import SuffixIndex
index = SuffixIndex(asynchronous=True)
index.preload([range(200_000)])
assert "torch" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("tokens", [[-1], [2**31], [1.5], "ab", [[1]], np.ones((2, 2), np.int32), np.ones(2), None])
def test_bad_tokens_change_nothing(tokens):
    index = SuffixIndex(asynchronous=True)
    index.start(0, [1])
    for call in (lambda: index.start(1, tokens), lambda: index.extend([0, 0], [[1], tokens])):
        with pytest.raises(ValueError, match="token"):
            call()
    index.start(1, [1])
    assert index.shared_tokens == 0


@pytest.mark.parametrize(
    "limits",
    [
        {"max_nodes": -1},
        {"max_nodes": 2**40},
        {"max_nodes": [1, 2]},
        {"max_depth": -1},
        {"min_prob": float("nan")},
        {"node_cost": 2},
        {"new_tokens": []},
        {"contexts": [[1], [2]]},
    ],
)
def test_bad_limits_are_refused(limits):
    with pytest.raises(ValueError, match=r"must|needs|range"):
        draft_after(SuffixIndex(), [1, 1], **limits)


@pytest.fixture
def state():
    index = SuffixIndex()
    index.preload([TEXT[:50], TEXT[50:]], "secret")
    return index.export_state()


def test_state_restores_drafts_and_partitions(state):
    index = SuffixIndex()
    index.import_state(state)
    assert draft_after(index, TEXT[60:90], "secret").tokens[:9] == TEXT[90:99]
    assert not draft_after(index, TEXT[60:90])


@pytest.mark.parametrize(
    "damage",
    [
        {"offsets": np.array([0, 50, 301])},
        {"offsets": np.array([0, 400, 300])},
        {"offsets": np.array([-1, 50, 300])},
        {"offsets": np.array([], np.int64)},
        {"tokens": np.full(300, -1, np.int32)},
        {"tokens": np.full(300, 1000, np.int32)},
        {"tokens": np.zeros(300)},
        {"partitions": np.zeros(1, np.uint64)},
        {"extra": np.zeros(1)},
    ],
)
def test_a_malformed_state_adds_nothing(state, damage):
    index = SuffixIndex()
    with pytest.raises(ValueError, match=r"offset|token|state"):
        index.import_state(state | damage, vocab_size=1000)
    assert index.shared_tokens == 0
