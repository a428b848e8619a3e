from pathlib import Path

import pytest

from sooner import OptionError
from sooner.drafters.ngram import NgramDrafter
from sooner.speculation.draft_choices import read_draft_option

AUTO = ["prediction", "suffix", "recycle"]
EXAMPLE = Path(__file__).parents[2] / "examples/custom_drafter.py"


@pytest.mark.parametrize(
    ("option", "names", "models"),
    [
        ("auto", AUTO, []),
        ("none", [], []),
        (None, [], []),
        ("ngram:min=3,max=5", ["ngram"], []),
        (["ngram", "suffix"], ["ngram", "suffix"], []),
        (["auto", "ngram"], ["ngram", *AUTO], []),
        (["suffix:shared=false", "auto"], ["suffix", "prediction", "recycle"], []),
        (NgramDrafter(), ["ngram"], []),
        (f"{EXAMPLE}:Bigrams", ["Bigrams"], []),
        ("owner/small", AUTO, [("owner/small", None)]),
        (Path("small"), AUTO, [(Path("small"), None)]),
        (["none", "owner/small:weights=auto"], [], [("owner/small", "auto")]),
        (["owner/small", "ngram"], ["ngram"], [("owner/small", None)]),
    ],
)
def test_models_join_auto_and_other_drafters_replace_it(option, names, models):
    choices = read_draft_option(option)
    assert ([drafter.name for drafter in choices.drafters], [(one.model, one.weights) for one in choices.models]) == (
        names,
        models,
    )


def test_settings_reach_the_drafter():
    assert read_draft_option(f"{EXAMPLE}:Bigrams:depth=7").drafters[0].depth == 7


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("ngarm", "did you mean 'ngram'"),
        ("ngram:3", "without a value"),
        ("ngram:min=2,max", "write max=value"),
        ("ngram:min=5,max=3", "at least 5"),
        ("suffix:share=false", "did you mean 'shared'"),
        ("owner/small:weights=int9", "did you mean 'int8'"),
        (str(EXAMPLE), "names no class"),
        (f"{EXAMPLE}:Bigram", "did you mean 'Bigrams'"),
        ("absent.py:Mine", "no file absent.py"),
        (NgramDrafter, "an instance"),
    ],
)
def test_mistakes(option, message):
    with pytest.raises(OptionError, match=message):
        read_draft_option(option)


def test_a_file_that_fails_to_load(tmp_path):
    (path := tmp_path / "mine.py").write_text("1 / 0")
    with pytest.raises(OptionError, match="ZeroDivisionError"):
        read_draft_option(f"{path}:Mine")
