"""What a run says when time or learning falls short, and that following it helps."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from sooner.cli.main import execute
from sooner.train import cache, job, lessons, plan, trainer
from sooner.train.history import Checkpoint, History
from sooner.train.outcome import Outcome
from sooner.train.recipe import Recipe
from sooner.train.report import Measurement


@pytest.fixture
def train(command, data, tmp_path, monkeypatch, capsys):
    """On a clock that only a training step and a shard of answers advance, by a minute each."""
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(plan, "time", clock)
    for owner, name in ((trainer.Trainer, "_step"), (cache.Cache, "write")):

        def slow(*arguments, original=getattr(owner, name)):  # noqa: B008
            clock.now += 60
            return original(*arguments)

        monkeypatch.setattr(owner, name, slow)
    monkeypatch.setattr(job.report, "measure", lambda *_: Measurement(1.1, 0.99, 8, "cpu"))
    monkeypatch.setattr(job.plotting, "can_plot", lambda: False)
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(data.read_text().splitlines()[:50]))

    def invoke(*flags):
        flags = ("--max-tokens", 12, "--batch-tokens", 44, "--max-batch", 16, "--learning-rate", 0.02, *flags)
        return execute(command(tmp_path / "out", "--epochs", 3, *flags, data=prompts)), "".join(capsys.readouterr())

    return invoke


def history(tmp_path):
    return Checkpoint(tmp_path / "out.work").read_history()


@pytest.mark.parametrize("method", ["eagle3", "dflash", "dspark", "distill"])
def test_time_that_ends_after_one_step_leaves_no_drafter(train, small, tmp_path, method):
    status, said = train("--method", method, *["--init", small] * (method == "distill"), "--minutes", 2)
    assert (status, (tmp_path / "out").exists()) == (1, False)
    assert "error: time ran out after 16 of 48 answers and 1 of 12 training steps, so no drafter was written" in said
    assert "raise --minutes to 15 or more" in said
    assert "--epochs" not in said


def test_more_minutes_go_on_from_there(train, tmp_path):
    assert train("--minutes", 2)[0] == train("--minutes", 2)[0] == 1
    assert history(tmp_path).step == 1
    status, said = train("--minutes", 25)
    assert (status, "training begins anew" in said) == (0, True)
    assert "Time ran out after 18 of 36 training steps. For a better drafter, raise --minutes" in said
    assert "--epochs" not in said
    status, said = train()
    assert (status, "resuming at step 18" in said, history(tmp_path).step) == (0, True, 36)
    assert "ran out" not in said


def test_a_drafter_stays_until_a_better_one_is_trained(train, tmp_path, monkeypatch):
    monkeypatch.setattr("sooner.train.preparation.ANSWERS_UNTIL", 0.01)
    assert "Time ran out after 16 of 48 answers. " in train("--minutes", 20)[1]
    before = (tmp_path / "out/model.safetensors").read_bytes()
    monkeypatch.setattr(lessons.FeatureLessons, "score", lambda *_: 1.0)
    assert train()[0] == 0
    assert (history(tmp_path).step, (tmp_path / "out/model.safetensors").read_bytes()) == (36, before)
    assert "an earlier run on fewer answers" in (tmp_path / "out/README.md").read_text()


def test_the_best_weights_are_kept_and_check_knows_who_made_them(train, target, tmp_path, monkeypatch, capsys):
    scores = iter([1.0, 1.5])
    monkeypatch.setattr(lessons.FeatureLessons, "score", lambda *_: next(scores, 1.2))
    status, said = train("--epochs", 1, "--learning-rate", 1e-6)
    assert (status, history(tmp_path).kept_step) == (0, 1)
    assert "does not pay here.\nIt stopped improving early" in said

    monkeypatch.setattr("sooner.speculation.fault_isolation.FEWEST_HITS", 10**6)
    flags = ["--draft", tmp_path / "out", "--threads", 1, "--kv-cache-gb", 0.01, "--max-tokens", 24]
    assert execute([*map(str, ["check", target, *flags])]) == 0
    out, err = capsys.readouterr()
    assert "`sooner train` made it for this model" in out.splitlines()[-1]
    assert "with the setting" not in out
    assert "almost never guesses right\n" in err
    assert execute([*map(str, ["check", shutil.copytree(target, tmp_path / "other"), *flags, "--max-tokens", 8])]) == 0
    assert f"made it for {target}. If this is another model" in capsys.readouterr().out


def test_weights_that_never_improve_are_not_written(train, tmp_path, monkeypatch):
    monkeypatch.setattr(lessons, "count_accepted", lambda *_: 0)
    status, said = train("--epochs", 1)
    assert (status, (tmp_path / "out").exists()) == (1, False)
    assert "no better than" in said
    assert "--minutes" not in said


def test_a_checkpoint_of_the_first_format_tells_its_best_step(tmp_path):
    stored = {"step": 4, "steps": 4, "seconds": 9.0, "losses": [1.0] * 4, "acceptance": {0: 1.0, 2: 1.6, 4: 1.5}}
    torch.save({"history": stored}, tmp_path / "checkpoint.pt")
    assert Checkpoint(tmp_path).read_history() == History(**stored, kept_step=2, kept_score=1.6)


@pytest.mark.parametrize(
    ("answers", "tokens_per_step", "speedup", "phrase"),
    [
        (90, 2.5, 1.0, "Its guesses are good, but"),
        (90, 1.2, 1.0, "still improving near the end. Train again into a new --out"),
        (16, 2.5, 1.4, "Disk space ran low after 16 of 90 answers"),
    ],
)
def test_each_cause_has_its_own_advice(answers, tokens_per_step, speedup, phrase):
    done = History(step=200, steps=200, planned_steps=200, kept_step=200, kept_score=1.5)
    measurement = Measurement(tokens_per_step, speedup, 8, "cpu")
    assert phrase in Outcome(Recipe(model="", data="", out=Path()), done, answers, 90, True, measurement).advice()[-1]
