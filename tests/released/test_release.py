"""What release 0.1.0 documented and stored still works. Never rewrite the files beside this one.

`examples/` has the code of its manual. `stored/` has what its `sooner train` wrote with FLAGS: a drafter, a cache, and
a run that was killed at its third checkpoint. Its draft store is in tests/loading.
"""

import shutil
from pathlib import Path

import pytest
import test_docs
from test_docs import models, url, workspace  # noqa: F401  (fixtures)

from sooner import LLM
from sooner.cli.main import execute

HERE = Path(__file__).parent
PAGES = sorted(HERE.glob("examples/*.txt"))
FLAGS = (
    "train model --data prompts.txt --raw --max-tokens 12 --batch-tokens 60 --threads 1 --kv-cache-gb 0.01 "
    "--vocab-size 32 --learning-rate 0.02 --epochs 24 --cache cache"
)


def pages_with(examples):
    return pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.stem)


@pages_with(lambda page: test_docs.blocks(page, "python"))
def test_its_python_examples(page, workspace, url):  # noqa: F811
    test_docs.test_python(page, workspace, url)


@pages_with(lambda page: list(test_docs.commands(page)))
def test_its_commands(page, workspace, url, monkeypatch, capsys):  # noqa: F811
    test_docs.test_commands(page, workspace, url, monkeypatch, capsys)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "stored", tmp_path / "stored"))


def guessed_share(draft, prompt="ABC"):
    with LLM("model", draft=draft, draft_tokens=4, threads=1, kv_cache_gb=0.01) as llm:
        [plain], [reply] = (llm.generate(prompt, temperature=0, max_tokens=12, speculate=on) for on in (False, True))
    assert reply.token_ids == plain.token_ids
    return reply.stats.accepted_tokens / len(reply.token_ids)


def test_its_trained_drafter_guesses_right(stored):
    assert guessed_share("drafter") > 0.6


def test_its_example_of_a_drafter_guesses_right(stored):
    assert guessed_share(f"{HERE}/examples/custom_drafter.py:Bigrams", "AFKPEJODINCHMBGL" * 2) > 0.5


@pytest.mark.parametrize("out", ["stopped", "new"])
def test_its_run_resumes_and_its_cache_is_used(stored, out, monkeypatch, capsys):
    monkeypatch.setattr("sooner.train.cache.Cache.write", lambda *_: pytest.fail("answers were written again"))
    assert execute([*FLAGS.split(), "--out", out]) == 0
    assert ("resuming at step" in "".join(capsys.readouterr())) == (out == "stopped")
    assert guessed_share(out) > 0.6
