"""`sooner check`."""

import re
import weakref

import pytest
import torch
import transformers

from sooner import SamplingParams
from sooner.bench.check import Acceptance
from sooner.cli import check_report
from sooner.cli.check import PROMPTS
from sooner.cli.main import execute
from sooner.engine.engine import Engine
from support.learned import load, random_tensors, save_drafter
from support.tiny import VOCAB_SIZE

TOKENS = 14


@pytest.fixture
def check(target, capsys):
    def invoke(*arguments):
        status = execute(
            [
                "check",
                str(target),
                "--threads",
                "1",
                "--kv-cache-gb",
                "0.01",
                "--max-tokens",
                str(TOKENS),
                *map(str, arguments),
            ]
        )
        return status, capsys.readouterr().out

    return invoke


@pytest.fixture(scope="module")
def fitted(target, tmp_path_factory):
    """An EAGLE-3 that is only `fc`, fitted from the hidden states 3, 5 and 6 to the answers by least squares."""
    replies = load(target).chat(
        [[{"role": "user", "content": prompt}] for prompt in PROMPTS], SamplingParams(temperature=0, max_tokens=TOKENS)
    )
    model, head = (
        transformers.AutoModelForCausalLM.from_pretrained(target),
        torch.randn(VOCAB_SIZE, 64, generator=torch.Generator().manual_seed(0)),
    )
    inputs, outputs = [], []
    for reply in replies:
        states = model(
            torch.tensor([reply.prompt_token_ids + reply.token_ids]), output_hidden_states=True
        ).hidden_states
        # Neighbouring layers are so alike that they would do as well, unless they are fitted to nothing.
        for layers, weight in (((3, 5, 6), 1), ((4, 6, 7), 0)):
            inputs.append(torch.cat([states[one][0, len(reply.prompt_token_ids) - 1 : -2] for one in layers], dim=1))
            outputs.append(weight * head[reply.token_ids[1:]])
    tensors = {
        name: 0 * tensor for name, tensor in random_tensors("eagle").items() if "o_proj" in name or "down_proj" in name
    }
    tensors |= {"fc.weight": (torch.cat(inputs).pinverse() @ torch.cat(outputs)).T.detach().contiguous()}
    tensors |= {"norm.weight": torch.ones(64), "lm_head.weight": head, "d2t": None, "t2d": None}
    return save_drafter(tmp_path_factory.mktemp("drafters") / "fitted", "eagle", tensors, draft_vocab_size=VOCAB_SIZE)


def test_the_text_is_the_same_and_acceptance_is_shown(check, target):
    status, out = check("--draft", "none", "--draft", f"{target}:weights=auto,tree=false", "--draft-tokens", 3)
    assert (status, out.count("same text and logprobs")) == (0, 4)
    [row] = [line for line in out.splitlines() if line.startswith(target.name)]
    assert row.split()[1::3] == ["100%"] * 3
    assert out.splitlines()[-2] == "Conclusion: Speculation leaves the text as it is."
    assert f"from {target.name}, which had the next token in 100%" in out.splitlines()[-1]


def test_no_row_is_empty():
    acceptance = Acceptance()
    acceptance.offered.update([("recycle", 1), ("recycle", 2)])
    *_, heading, row, note = check_report.acceptance_table(["prediction", "suffix", "recycle"], acceptance).splitlines()
    assert (heading.split()[-2:], row.split()[0]) == (["1", "2"], "recycle")
    assert note.startswith("No guess came from suffix that")
    assert "too few guesses" in check_report.judge_guesses(["recycle"], acceptance)


@pytest.mark.parametrize(
    ("fault", "phrase"),
    [({}, "Please report it"), ({"keeps_text": False}, "drop --verifier"), ({"is_batch_invariant": False}, "rounding")],
)
def test_different_text_is_put_down_to_its_cause(fault, phrase):
    facts = {"is_same": False, "has_guessed": True, "keeps_text": True, "is_batch_invariant": True}
    assert phrase in check_report.judge_text(**facts | fault)


def test_a_check_without_guesses_does_not_vouch_for_speculation(check):
    assert "speculation was not tested" in check("--draft", "none", "--max-tokens", 3)[1].splitlines()[-1]


def test_the_fingerprint_follows_the_weights_and_nothing_else(check):
    def fingerprint(*arguments):
        line, scope = check("--max-tokens", 3, *arguments)[1].split("\n\n")[-2].splitlines()
        return re.fullmatch(r"Fingerprint: ((\w{4}-){3}\w{4})", line)[1], scope.startswith("Every CPU")

    first = fingerprint("--weights", "int8")
    assert fingerprint("--weights", "int8", "--draft", "none", "--threads", 2, "--raw") == (first[0], True)
    assert fingerprint("--weights", "int16")[0] != first[0]
    assert not fingerprint("--backend", "reference")[1]


def test_it_fails_when_the_text_differs(check, target):
    status, out = check("--draft", target, "--verifier", "rejection")
    assert (status, "greedy, batched: same text" in out, "sampled, alone: THE TEXT DIFFERS (prompt" in out) == (
        1,
        True,
        True,
    )


def test_it_finds_layer_ids_that_are_off_by_one(check, fitted):
    remedy = f"does better with the setting layers=[3,5,6]. Give it as --draft '{fitted}:layers=[3,5,6]'."
    assert remedy in check("--draft", f"{fitted}:layers=[4,6,7]")[1]
    assert "no other setting does clearly better." in check("--draft", f"{fitted}:layers=[3,5,6]")[1]
    status, out = check("--draft", f"{fitted}:layers=[3,5,6],rope_theta=10000")
    assert (status, out.splitlines()[-1]) == (0, "The drafter fitted works well with this model.")
    assert "  100%  as it is\n\n" in out


def test_it_finds_a_missing_chat_template(check, fitted):
    out = check("--draft", f"{fitted}:layers=[3,5,6]", "--raw")[1]
    assert "rope_theta=1000000" in out
    assert "does better with the model's chat template (drop --raw)." in out


def test_it_says_when_nothing_helps(check, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("one\ntwo\nthree\n")
    assert (
        "no other setting helps. It may have been made for another model"
        in check("--draft", save_drafter(tmp_path / "random", "dflash"), "--input", prompts)[1]
    )


def test_the_model_is_freed_before_the_diagnosis_loads_it_again(check, monkeypatch):
    engines, alive, close = [], [], Engine.close
    monkeypatch.setattr(Engine, "close", lambda engine: (engines.append(weakref.ref(engine)), close(engine)))
    monkeypatch.setattr("sooner.bench.diagnosis.Diagnosis", lambda *_: alive.extend(one() for one in engines))
    check("--draft", "none", "--max-tokens", 3)
    assert alive == [None]
