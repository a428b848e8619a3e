import numpy as np
import pytest

from sooner.compat.arctic import SuffixDecodingCache, SuffixDecodingDraft

TEXT = list(range(100, 200))


def respond(cache, req_id, tokens):
    cache.start_request(req_id, [1])
    cache.add_active_response(req_id, tokens)
    cache.stop_request(req_id)


def test_a_repeat_is_continued_within_the_budget():
    cache, text = SuffixDecodingCache(), [1, 2, 3, 4, 5, 6, 1, 2, 3]
    cache.start_request("a", np.array(text, np.int32))
    draft = cache.speculate("a", text)
    assert (draft.token_ids, draft.parents, draft.match_len) == ([4, 5, 6], [-1, 0, 1], 3)
    assert draft.score == pytest.approx(sum(draft.probs))
    assert SuffixDecodingDraft.from_native(draft) == draft
    assert cache.speculate("a", text, max_spec_offset=-1).token_ids == [4, 5]
    assert cache.speculate("a", text, 1).token_ids == [4]
    assert cache.speculate("a", [3, 4, 5]).token_ids[0] == 6
    assert cache.speculate("a", [9]) == cache.speculate("a", []) == SuffixDecodingDraft()


def test_only_tree_mode_branches():
    cache, text = SuffixDecodingCache(), [1, 2, 3, 4, 1, 2, 3, 5, 1, 2, 3]
    cache.start_request("a", text)
    assert cache.speculate("a", text).parents == [-1, 0, 1]
    assert cache.speculate("a", text, use_tree_spec=True).parents.count(-1) == 2


def test_the_oldest_response_is_evicted():
    cache = SuffixDecodingCache(max_cached_requests=2)
    cached, active = cache.cached_requests, cache.active_requests
    respond(cache, "old", TEXT[:50])
    respond(cache, ("new", 1), TEXT[50:])
    cache.start_request("reader", [1])
    assert (cached - active, list(active)) == ({("new", 1)}, ["reader"])
    assert not cache.speculate("reader", TEXT[5:9]).token_ids
    assert cache.speculate("reader", TEXT[55:59]).token_ids == TEXT[59:63]


@pytest.mark.parametrize("how", ["evict", "restart", "evict while active"])
def test_a_response_can_be_withdrawn(how):
    cache = SuffixDecodingCache()
    respond(cache, "older", [7, 8])
    cache.start_request("reader", [1])
    cache.start_request("a", [1])
    cache.add_active_response("a", TEXT)
    assert cache.speculate("reader", TEXT[:9]).token_ids
    if how != "evict while active":
        cache.stop_request("a")
    if how == "restart":
        cache.start_request("a", [1])
    else:
        cache.evict_cached_response("a")
    if how == "evict while active":
        cache.add_active_response("a", TEXT)
    assert not cache.speculate("reader", TEXT[:9]).token_ids


def test_zero_cached_requests_shares_nothing():
    cache = SuffixDecodingCache(max_cached_requests=0)
    respond(cache, "a", TEXT)
    cache.start_request("b", [1])
    assert not cache.cached_requests
    assert not cache.speculate("b", TEXT[:9]).token_ids


def test_batch_calls_on_an_asynchronous_cache():
    cache = SuffixDecodingCache(asynchronous=True)
    cache.start_request("a", [1])
    cache.start_request("b", [1])
    cache.add_active_responses(["a", "b"], [TEXT[:50], [7]])
    drafts = cache.speculate_batch(["a", "b"], [[60, 61], TEXT[4:6]], new_token_ids=[[60, 61, 62, 60, 61], TEXT[4:6]])
    assert [draft.token_ids[0] for draft in drafts] == [62, TEXT[6]]
    cache.close()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda cache: cache.start_request("a", [1]), "already active"),
        (lambda cache: cache.add_active_response("b", [1]), "not active"),
        (lambda cache: cache.stop_request("b"), "not active"),
        (lambda cache: cache.speculate("b", [1]), "not active"),
        (lambda cache: cache.evict_cached_response("b"), "not cached"),
        (lambda cache: cache.start_request("b", np.zeros(2, np.int64)), "int32"),
        (lambda cache: cache.add_active_response("a", np.zeros((2, 2), np.int32)), "one-dimensional"),
        (lambda cache: cache.speculate("a", np.zeros(4, np.int32)[::2]), "contiguous"),
        (lambda cache: SuffixDecodingCache(max_cached_requests=2**31), "max_cached_requests"),
    ],
)
def test_misuse_raises_value_error(call, message):
    cache = SuffixDecodingCache()
    cache.start_request("a", [1])
    with pytest.raises(ValueError, match=message):
        call(cache)
    assert list(cache.active_requests) == ["a"]


def test_a_batch_may_be_the_rows_of_an_array():
    cache, rows = SuffixDecodingCache(), np.array([[1, 2, 3], [4, 5, 6]], np.int32)
    cache.start_request("a", [1, 2, 3, 7])
    cache.start_request("b", [4, 5, 6, 8])
    drafts = cache.speculate_batch(["a", "b"], rows, new_token_ids=rows)
    assert [draft.token_ids[0] for draft in drafts] == [7, 8]
