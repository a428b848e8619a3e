import pytest

from sooner.cache.pages import PagePool, PrefixDigests, physical_slots
from sooner.cache.paging import PagedText, Paging

TEXT = list(range(50))


def cache_text(pool, tokens, salt=None):
    """Publishes a text's full pages, and returns them all, still held."""
    pages, digests = [], PrefixDigests(tokens, salt)
    assert pool.grow(pages, len(tokens))
    for index in range(len(tokens) // 16):
        pool.publish(pages[index], digests[index])
    return pages


def hit(pool, tokens, salt=None):
    text = PagedText(tokens, salt)
    assert Paging(pool).seat(text, reads_cache=True)
    found = text.pages[: text.computed // 16]
    pool.shrink(text.pages, 0)
    return found


def test_physical_slots():
    assert physical_slots([3, 1], [0, 15, 16, 17]) == [48, 63, 16, 17]


def test_growing_is_all_or_nothing():
    pool, pages = PagePool(3), []
    assert pool.grow(pages, 17)
    assert not pool.grow(pages, 49)
    assert (len(pages), pool.available) == (2, 1)
    pool.shrink(pages, 16)
    assert (len(pages), pool.available) == (1, 2)
    pool.audit([pages])


def test_a_hit_covers_whole_pages_of_the_same_history_and_salt():
    pool = PagePool(8)
    pages = cache_text(pool, TEXT)
    assert hit(pool, TEXT) == pages[:3]
    assert hit(pool, TEXT[:48]) == pages[:2]  # the last token must be computed, for its logits
    assert hit(pool, [*TEXT[:20], 99, *TEXT[21:]]) == pages[:1]
    assert hit(pool, TEXT[16:]) == []
    assert hit(pool, TEXT, "None") == hit(pool, TEXT, "") == []
    pool.audit([pages])


def test_eviction_takes_the_end_of_the_oldest_text_and_starts_a_generation():
    pool, other, taken = PagePool(6), TEXT[::-1][:33], []
    old = cache_text(pool, TEXT[:48])
    pool.shrink(old[:], 0)
    pool.shrink(cache_text(pool, other), 0)
    generation = pool.generations[old[2]]
    assert pool.grow(taken, 32)
    assert taken[1] == old[2]
    assert pool.generations[old[2]] == generation + 1
    assert [pool.find(PrefixDigests(TEXT, None)[index]) for index in range(3)] == [*old[:2], None]
    pool.shrink(taken, 0)
    assert len(hit(pool, other)) == 2
    pool.audit([])


def test_a_hit_needs_room_for_the_rest_of_the_text():
    pool, blocker, text = PagePool(4), [], PagedText(TEXT)
    pool.shrink(cache_text(pool, TEXT), 0)
    pool.grow(blocker, 1)
    assert not Paging(pool).seat(text, reads_cache=True)
    assert text.pages == []
    pool.audit([blocker])


def test_a_text_computed_twice_is_kept_once():
    pool = PagePool(9)
    first, second = cache_text(pool, TEXT), cache_text(pool, TEXT)
    assert hit(pool, TEXT) == first[:3]
    pool.shrink(first, 0)
    pool.shrink(second, 0)
    assert pool.grow(first, 9 * 16)
    pool.audit([first])


def test_the_audit_notices_a_leak():
    pool = PagePool(2)
    pool.grow([], 1)
    with pytest.raises(AssertionError, match="miscounted"):
        pool.audit([])
