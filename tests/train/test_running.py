"""Data, resuming, ranks, budgets and refusals."""

import json
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import transformers

from sooner.cli.main import execute
from sooner.models.sources import inspect_model
from sooner.options import Options
from sooner.speculation.draft_choices import ModelChoice
from sooner.speculation.learned_setup import open_layout
from sooner.text.tokenizer import Tokenizer
from sooner.train import cache, trainer
from sooner.train.corpus import Corpus
from sooner.train.recipe import Recipe
from support.learned import save_drafter
from support.torchrun import torchrun

SHORT = ("--epochs", 1)


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def history(folder):
    return torch.load(f"{folder}.work/checkpoint.pt")["history"]


def interrupt(monkeypatch, owner, name, calls):
    original, left = getattr(owner, name), iter(range(calls))

    def limited(*arguments):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(owner, name, limited)


@pytest.mark.parametrize(("method", "saved_step"), [("dspark", 12), ("distill", 8)])
def test_a_run_that_is_stopped_twice_resumes_to_the_same_bytes(command, small, tmp_path, capsys, method, saved_step):
    shape = ("--init", small, "--learning-rate", 0.01) if method == "distill" else ("--block-size", 3)
    flags = ("--method", method, *shape, "--samples", 2, *SHORT)
    assert execute(command(tmp_path / "whole", *flags)) == 0
    for owner, name, calls in ((cache.Cache, "write", 4), (trainer.Trainer, "_step", 14)):
        with pytest.MonkeyPatch.context() as patch:
            interrupt(patch, owner, name, calls)
            assert execute(command(tmp_path / "stopped", *flags)) == 130
    assert execute(command(tmp_path / "stopped", *flags, "--epochs", 2)) == 1
    assert execute(command(tmp_path / "stopped", *flags)) == 0
    assert weights(tmp_path / "stopped") == weights(tmp_path / "whole")
    assert history(tmp_path / "stopped")["losses"] == history(tmp_path / "whole")["losses"]
    err = capsys.readouterr().err
    assert "another epochs (1, not 2)" in err
    assert f"resuming at step {saved_step}" in err


@pytest.mark.parametrize("kind", ["eagle", "dspark"])
def test_parameters_keep_the_order_in_which_a_stored_run_has_their_state(target, tmp_path, kind):
    drafter = save_drafter(tmp_path / kind, kind, aux_hidden_state_layer_ids=[0, 1, 3])
    with ExitStack() as stack:
        shapes = open_layout(ModelChoice(drafter), inspect_model(target, "auto", Options()), stack, False).shapes
    norms = ["input_layernorm", "post_attention_layernorm"]
    expected = {
        "eagle": ["norm", *(f"midlayer.{name}" for name in [*norms, "hidden_norm"])],
        "dspark": [
            *("norm", "hidden_norm"),
            *(f"layers.{at}.{name}" for at in (0, 1) for name in [*norms, "self_attn.q_norm", "self_attn.k_norm"]),
            *(f"markov_head.{name}" for name in ("markov_w2", "gate_proj", "gate_proj.bias", "markov_w1")),
            *("confidence_head.proj", "confidence_head.proj.bias"),
        ],
    }
    adam = [name.removesuffix(".weight") for name, shape in shapes.items() if len(shape) == 1 or "_head." in name]
    assert [name for name in adam if name != "lm_head"] == expected[kind]


def test_two_ranks_share_the_answers_and_the_batches(command, tmp_path):
    assert execute(command(tmp_path / "one", "--epochs", 2)) == 0
    launch = torchrun("-m", "sooner", *command(tmp_path / "two", "--epochs", 2))
    done = subprocess.run(**launch, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("tokens per step") == 1
    shards = [
        {path.name: path.read_bytes() for path in (tmp_path / name / "cache").iterdir()}
        for name in ("one.work", "two.work")
    ]
    assert shards[0] == shards[1]
    one, two = history(tmp_path / "one"), history(tmp_path / "two")
    assert two["steps"] == one["steps"] // 2
    assert two["losses"][0] == pytest.approx(sum(one["losses"][:2]) / 2, rel=0.05)
    assert two["losses"][-1] < 0.8 * two["losses"][0]


def test_recorded_answers_are_kept_with_the_models_own_features_and_labels(command, target, tmp_path):
    data = tmp_path / "data.csv"
    data.write_text("prompt;response\n" + "".join(f"question {n};{'long ' * 60}answer {n}\n" for n in range(4)))
    assert execute(command(tmp_path / "out", "--keep-answers", *SHORT, data=data)) == 0
    [text, *_] = cache.read_texts([tmp_path / "out.work/cache/training-000000.safetensors"])
    assert bytes(text.tokens[text.prompt_length : -2].tolist()).endswith(b"long answer ")
    with torch.no_grad():
        output = transformers.AutoModelForCausalLM.from_pretrained(target)(
            text.tokens[None, :-1], output_hidden_states=True
        )
    expected = output.logits[0, text.prompt_length - 1 :].softmax(1).gather(1, text.label_ids.long())
    torch.testing.assert_close(text.label_probs.float(), expected, atol=2e-3, rtol=0)
    torch.testing.assert_close(text.features[:, 2].float(), output.hidden_states[2][0], atol=0.01, rtol=0.01)


def test_a_conversation_lies_on_one_side_of_the_split(target, tmp_path):
    turns = [
        [("human", f"opening {n % 10}"), ("gpt", "first"), ("human", f"more {n}"), ("gpt", "second")] for n in range(20)
    ]
    (data := tmp_path / "sharegpt.json").write_text(
        json.dumps([{"conversations": [{"from": who, "value": said} for who, said in one]} for one in turns])
    )
    corpus = Corpus(
        Recipe(model="", data=str(data), out=Path("out"), samples=3), Tokenizer.from_folder(target), 512, 259
    )
    training = list(corpus.training())
    assert (len(corpus.held_out), len(training)) == (2, 3 * 32)
    assert corpus.training_count == len(training)
    assert not any(one.prompt[: len(held.prompt)] == held.prompt for one in training for held in corpus.held_out)


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        ("same\nsame\n", [], "nothing to learn from"),
        ("a long one\nand another\n", ["--max-length", 5], "longer than --max-length"),
        ('{"prompt": "a", "response": ""}\n{"prompt": "b", "response": ""}\n', ["--keep-answers"], "nothing to learn"),
        ('{"prompt": "a"}\n{"promt": "b"}\n', [], "line 2"),
        ('{"prompt": "a"}\n{"prompt": [999]}\n', [], "line 2"),
        ("a\nb\n", ["--method", "eagle"], "did you mean 'eagle3'"),
        ("a\nb\n", ["--samples", 2, "--temperature", 0], "all the same"),
        ("a\nb\n", ["--feature-layers", 4], "from 0 to 3"),
        ("a\nb\n", ["--init", "x/y", "--layers", 2], "keeps its shape"),
        ("a\nb\n", ["--method", "distill"], "with --init"),
        ("a\nb\n", ["--method", "distill", "--init", "x/y", "--unroll", 2], "drop --unroll"),
        ("a\nb\n", ["--draft", "ngram"], "no part in training"),
    ],
)
def test_refusals_leave_nothing_behind(command, tmp_path, capsys, content, flags, cause):
    (data := tmp_path / "data").write_text(content)
    assert execute(command(tmp_path / "out", *flags, data=data)) in (1, 2)
    assert cause in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [data]


def test_other_files_and_a_small_disk_are_respected(command, target, tmp_path, capsys):
    assert execute(command(target)) == execute(command(tmp_path / "out", "--cache", target)) == 1
    assert capsys.readouterr().err.count("holds other files") == 2
    assert execute(command(tmp_path / "out", "--samples", 10**12)) == 1
    assert "the cache may take" in capsys.readouterr().err
