import pytest

from sooner.drafters.base import DraftContext, DraftHost, Outcome
from sooner.drafters.suffix import SuffixDrafter, SuffixIndex
from sooner.errors import OptionError
from sooner.sampling.params import SamplingParams
from sooner.tree import DraftTree

TEXT = list(range(100, 200))


def request(prompt, min_prob=0.0, **params):
    return DraftContext(
        0, list(prompt), len(prompt), SamplingParams(**params), max_nodes=8, max_depth=8, min_prob=min_prob
    )


def write(drafter, context, tokens):
    context.tokens += tokens
    drafter.observe([Outcome(context, tokens, DraftTree(), 0)], None)


@pytest.mark.parametrize("update", ["sync", "async"])
def test_a_draft_continues_the_newest_tokens(update):
    drafter, context = SuffixDrafter(update=update), request([1])
    for tokens, expected in [(TEXT + TEXT[:20], TEXT[20:28]), (TEXT[50:70], TEXT[70:78])]:
        write(drafter, context, tokens)
        assert drafter.draft([context])[0].tokens == expected


@pytest.mark.parametrize(("shared", "salt", "expected"), [(True, "a", TEXT[20:28]), (True, "b", []), (False, "a", [])])
def test_responses_are_shared_within_a_salt(shared, salt, expected):
    drafter, writer = SuffixDrafter(shared=shared), request([1], cache_salt="a")
    write(drafter, writer, TEXT)
    drafter.release(writer)
    assert drafter.draft([request(TEXT[:20], cache_salt=salt)])[0].tokens == expected


def test_prompts_and_opted_out_requests_are_never_stored():
    drafter, writer, private = SuffixDrafter(), request(TEXT), request([1], speculate=False)
    drafter.release(request(TEXT))
    write(drafter, writer, [5])
    for token in TEXT:
        write(drafter, private, [token])
    drafter.release(writer)
    drafter.release(private)
    drafter.close()
    assert drafter.export_state()["tokens"].tolist() == [5]


def test_a_running_request_is_shared_without_being_drafted_for():
    drafter, writer = SuffixDrafter(), request([1])
    for token in TEXT:
        write(drafter, writer, [token])
    assert drafter.draft([request(TEXT[:20])])[0].tokens == TEXT[20:28]


def test_the_higher_of_the_two_thresholds_applies():
    def size(setting, asked):
        return len(SuffixDrafter(min_prob=setting).draft([request(TEXT + TEXT[:4], asked)])[0])

    assert 0 < size(0.4, 0.01) == size(0.01, 0.4) < size(0.01, 0.01)


def test_a_planners_price_replaces_the_assumed_one():
    drafter = SuffixDrafter(node_cost=1)
    unpriced, priced = drafter.draft([request(TEXT + TEXT[:20]), request(TEXT + TEXT[:20], min_prob=0.1)])
    assert len(unpriced) < len(priced) == 8


@pytest.mark.parametrize(
    ("update", "spare", "threads"), [("auto", True, 1), ("auto", False, 0), ("sync", True, 0), ("async", False, 1)]
)
def test_auto_updates_in_the_background_only_with_a_spare_core(monkeypatch, update, spare, threads):
    started = []
    monkeypatch.setattr(SuffixIndex, "run_in_background", lambda index: started.append(index))
    SuffixDrafter(update=update).attach(DraftHost(1000, has_spare_core=spare))
    assert len(started) == threads


@pytest.mark.parametrize(
    "settings", [{"shared": "no"}, {"max_tokens": 0}, {"min_prob": 2}, {"node_cost": -1}, {"update": "later"}]
)
def test_bad_settings_are_named(settings):
    with pytest.raises(OptionError, match=next(iter(settings))):
        SuffixDrafter(**settings)
