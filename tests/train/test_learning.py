"""From prompts to acceptance in the engine, which holds only if features, shifts and masks line up."""

import json
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import safetensors.torch
import torch

from sooner import SamplingParams
from sooner.cli.main import execute
from sooner.models.layout import DecoderLayout
from sooner.models.sources import inspect_model
from sooner.options import Options
from sooner.replies import tokens_per_step
from sooner.speculation.draft_choices import ModelChoice
from sooner.speculation.learned_setup import open_layout
from sooner.train import lessons, shortlist
from sooner.train.batches import load_batch
from sooner.train.cache import TRAINING, Cache, list_entries
from sooner.train.corpus import Example
from sooner.train.harvest import Harvest, Recorder
from sooner.train.student import Student
from sooner.weights.opening import open_checkpoint
from support.learned import KINDS, learned_of, load, save_drafter

UNSEEN = ["zebra", "Quilt", "mango", "Vixen"]
GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
ORACLE_PYTHON = os.environ.get("SOONER_ORACLE_PYTHON")


def chain_speed(target, drafter):
    replies = load(target, f"{drafter}:tree=false", draft_tokens=3).generate(UNSEEN, GREEDY)
    return tokens_per_step([reply.stats for reply in replies])


def test_acceptance_rises_from_chance_to_high(target, trained):
    # DSpark's first slot hands the newest token's embedding to the head, which is all that this target needs.
    chance = 2.05 if "dspark" in trained.parent.name else 1.15
    assert chain_speed(target, trained.with_name("drafter.work") / "start") < chance
    assert chain_speed(target, trained) > 3.3
    assert "tokens per step with 16 guesses a step" in (trained / "README.md").read_text()
    assert sorted(path.name for path in trained.iterdir()) == [
        "README.md",
        "config.json",
        "curves.svg",
        "model.safetensors",
    ]


def test_it_learns_from_shortlists_on_a_cpu_without_bfloat16(target, command, tmp_path, monkeypatch):
    monkeypatch.setattr(lessons, "variant_names", lambda: ["avx2"])
    monkeypatch.setattr(shortlist, "SAMPLED_TOKENS", 32)
    monkeypatch.setattr(shortlist, "_SIZE_STEP", 8)
    flags = ("--cache", tmp_path.parent / "cache", "--epochs", 3, "--learning-rate", 0.02)
    assert execute(command(tmp_path / "out", *flags)) == 0
    assert chain_speed(target, tmp_path / "out") > 3.3


def student_guesses(target, drafter, tmp_path):
    """Along two texts in one batch: their tokens, the batch, and the logits over the target's vocabulary."""
    with ExitStack() as stack:
        source = inspect_model(target, "auto", Options())
        layout = open_layout(ModelChoice(drafter), source, stack, False)
        scales = torch.rand(len(layout.config.feature_layers), 64) + 0.5
        own = DecoderLayout(source.architecture, stack.enter_context(open_checkpoint(target)), "auto")
        student = Student(layout, own, scales, torch.device("cpu"))
    recorder, cache = Recorder(layout.config.feature_layers), Cache(tmp_path / "texts", {})
    examples = [Example(list(word.upper().encode()), None, b"") for word in UNSEEN[:2]]
    Harvest(load(target, recorder)._engine, recorder, cache).fill(TRAINING, examples, (0.5, 16, 0), lambda _: True, int)
    batch = load_batch(list_entries(cache.path(TRAINING, 0)), 100, "", torch.device("cpu"))
    with torch.no_grad():
        logits, confidences = student.guess(student.snapshot(torch.float32), batch, unroll=3)
    wide = torch.full((*logits.shape[:2], source.architecture.config.vocab_size), -torch.inf)
    return batch, wide.index_copy(2, student.target_ids, logits), confidences


def assert_training_matches_inference(target, drafter, tmp_path):
    batch, logits, confidences = student_guesses(target, drafter, tmp_path)
    anchor = int((batch.texts[batch.anchors] == 1).nonzero()[6])  # In the second text, which must not see the first.
    text = batch.tokens[batch.texts == 1].tolist()
    length = int(batch.positions[batch.anchors[anchor]]) + 1
    llm = load(target, f"{drafter}:weights=float32")
    learned, rows, log_odds = learned_of(llm), [], []

    def follow_the_text(builders):
        [builder] = builders
        rows.append(learned._widen(learned._root_logits(builders))[0].clone())
        for token in text[length : length + logits.shape[1] - 1]:
            log_odds.append(learned._confidences(builders))
            builder.feed([token], builder.level)
            rows.append(learned._widen(learned._logits_below(builders))[0].clone())

    learned._grow_ranked = follow_the_text
    llm.generate(text[: length - 1], SamplingParams(max_tokens=3, logit_bias={text[length - 1]: 1000}))
    # The cache rounds features to bfloat16.
    torch.testing.assert_close(
        torch.stack(rows), logits[anchor], atol=0.02 * logits[logits.isfinite()].std(), rtol=0.01
    )
    if confidences is not None:
        torch.testing.assert_close(torch.cat(log_odds), confidences[anchor, :-1], atol=0.05, rtol=0.01)


def test_training_and_inference_give_the_same_logits(target, trained, tmp_path):
    assert_training_matches_inference(target, trained, tmp_path)


def test_dflash2_is_not_fine_tuned(command, tmp_path, capsys):
    start = save_drafter(tmp_path / "start", "dflash2", aux_hidden_state_layer_ids=[0, 1, 3])
    assert execute(command(tmp_path / "tuned", "--init", start)) == 2
    assert "is no EAGLE-3, DFlash or DSpark drafter" in capsys.readouterr().err


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "dflash2"])
def test_other_layouts_are_fine_tuned_and_keep_their_vocabulary(target, command, tmp_path, kind):
    layers = {"aux_hidden_state_layer_ids": [0, 1, 3], "num_target_layers": None, "sliding_window": 5}
    start = save_drafter(tmp_path / "start", kind, **layers)
    assert_training_matches_inference(target, start, tmp_path)
    assert execute(command(tmp_path / "tuned", "--init", start, "--epochs", 2, "--learning-rate", 0.02)) == 0
    before, after = (safetensors.torch.load_file(one / "model.safetensors") for one in (start, tmp_path / "tuned"))
    assert ("d2t" in before) == ("d2t" in after)
    assert "d2t" not in before or torch.equal(before["d2t"], after["d2t"])
    assert chain_speed(target, tmp_path / "tuned") > chain_speed(target, start)
    old, new = (learned_of(load(target, one)).network.config for one in (start, tmp_path / "tuned"))
    for name in ("kind", "rope", "reaches", "feature_layers", "block_size", "samples_from_anchor", "norm_eps"):
        assert getattr(old, name) == getattr(new, name)


@pytest.mark.skipif(not ORACLE_PYTHON, reason="run by `make test-oracles`")
def test_speculators_loads_it_and_gives_the_same_logits(target, trained, tmp_path):
    batch, logits, _ = student_guesses(target, trained, tmp_path)
    script, text = Path(__file__).with_name("read_with_speculators.py"), batch.tokens[batch.texts == 0].tolist()
    environment = os.environ | {"TORCHDYNAMO_DISABLE": "1", "HF_HUB_OFFLINE": "1", "PYTHONPATH": ""}
    anchor = str(int(batch.anchors[4]))
    subprocess.run(
        [ORACLE_PYTHON, script, trained, json.dumps(text), anchor, tmp_path / "rows.pt"], check=True, env=environment
    )
    ours = logits[4][logits[4].isfinite()].view(logits.shape[1], -1)
    torch.testing.assert_close(torch.load(tmp_path / "rows.pt"), ours, atol=0.02 * ours.std(), rtol=0.01)
