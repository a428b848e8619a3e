"""`--method distill`, from prompts to acceptance in the engine."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from sooner import SamplingParams
from sooner.cli.main import execute
from sooner.models.sources import inspect_model
from sooner.options import Options
from sooner.replies import tokens_per_step
from sooner.train import cache, job
from sooner.train.batches import load_batch
from sooner.train.distillation import Distillation
from sooner.train.recipe import Recipe
from sooner.train.report import Gain, Measurement
from sooner.train.tunable_model import TunableModel
from support.learned import load, save_drafter
from support.tiny import save_tiny_model

GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)


@pytest.fixture(scope="module")
def tuned(command, small, tmp_path_factory):
    out = tmp_path_factory.mktemp("distilled") / "draft"
    assert execute(command(out, "--method", "distill", "--init", small, "--learning-rate", 0.01)) == 0
    return out


def test_acceptance_rises_from_chance_to_high(target, small, tuned):
    before, after = (
        load(target, f"{one}:tree=false", draft_tokens=3).generate(["zebra", "Quilt"], GREEDY) for one in (small, tuned)
    )
    assert tokens_per_step([reply.stats for reply in before]) < 1.15
    assert tokens_per_step([reply.stats for reply in after]) > 3.3
    assert [reply.token_ids for reply in before] == [reply.token_ids for reply in after]


def test_transformers_opens_it_and_finds_the_reported_agreement(small, tuned):
    texts = list(cache.read_texts(sorted(Path(f"{tuned}.work/cache").glob("held-out-*"))))
    assert not any(text.features.numel() for text in texts)
    reported = (tuned / "README.md").read_text().partition("first choice: ")[2].split()[:3:2]
    for folder, figure in zip((small, tuned), reported, strict=True):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert model.dtype == torch.bfloat16
        assert transformers.AutoTokenizer.from_pretrained(folder).encode("AB") == [65, 66]
        agreed = [
            model(text.tokens[None, :-1]).logits[0, text.prompt_length :].argmax(1) == text.label_ids[1:, 0]
            for text in texts
        ]
        assert 100 * torch.cat(agreed).float().mean().item() == pytest.approx(float(figure.rstrip("%")), abs=2)


def test_padding_reaches_no_text_of_a_recurrent_model_with_fewer_tokens(target, tmp_path):
    model = save_tiny_model(tmp_path / "draft", "lfm2", layer_types=["conv", "full_attention"])
    lengths, shard = (9, 4, 6), tmp_path / "cache/shard"
    labels = torch.tensor([[65, 400]] * 3, dtype=torch.int32), torch.full((3, 2), 0.5)
    texts = [
        cache.Text(torch.arange(n) + n, torch.empty(n - 1, 0, 0), *(one.clone() for one in labels)) for n in lengths
    ]
    cache.Cache(shard.parent, {}).write(shard, texts)
    draft = TunableModel(str(tmp_path / "draft"), inspect_model(target, "auto", Options()), Options())
    lessons = Distillation(draft, Recipe(model="", data="", out=tmp_path), 500, torch.device("cpu"))
    [part] = lessons._parts(cache.list_entries(shard))
    assert [entry.length for entry in part] == sorted(lengths)
    expected = torch.cat([model(texts[entry.number].tokens[None, :-1]).logits[0, -2:] for entry in part])
    logits = lessons._logits(load_batch(part, 6, "", torch.device("cpu"))).float()
    torch.testing.assert_close(logits, expected, atol=0.15 * expected.std().item(), rtol=0)
    assert lessons.learn(part, 0, 0).item() == pytest.approx(-(2 * logits).log_softmax(1)[:, 65].mean().item() / 2)


def test_a_model_that_tuning_spoils_is_not_handed_over(command, tuned, tmp_path, capsys):
    flags = ("--method", "distill", "--init", tuned, "--cache", f"{tuned}.work/cache", "--epochs", 1)
    assert execute(command(tmp_path / "out", *flags, "--learning-rate", 5, "--batch-tokens", 2000)) == 1
    out, err = capsys.readouterr()
    assert f"did not make {tuned} guess better" in err
    assert "use that as it is" in err
    assert (out, (tmp_path / "out").exists()) == ("", False)


def test_more_agreement_is_not_called_better_if_the_engine_accepts_no_more():
    assert "not shown to be better" in Measurement(3.0, 1.5, 8, "cpu", Gain(0.7, 0.71, 3.0)).setback
    assert Measurement(3.1, 1.5, 8, "cpu", Gain(0.7, 0.71, 3.0)).setback is None


def changed(folder, name, change):
    content = json.loads((folder / name).read_text())
    change(content)
    (folder / name).write_text(json.dumps(content))


def swap_tokens(tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]


def quantise(config):
    config["quantization_config"] = {"quant_method": "gptq", "bits": 4, "group_size": 32}


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (shutil.rmtree, "there is no folder"),
        (lambda folder: (folder / "model.safetensors").unlink(), "no .safetensors weights"),
        (lambda folder: changed(folder, "tokenizer.json", swap_tokens), "another tokenizer"),
        (lambda folder: changed(folder, "config.json", quantise), "is quantised with"),
        (lambda folder: (folder / "adapter_config.json").write_text("{}"), "holds an adapter"),
        (lambda folder: (shutil.rmtree(folder), save_drafter(folder, "eagle")), "drop --method"),
        (lambda folder: (shutil.rmtree(folder), folder.write_bytes(b"GGUF\3\0\0\0" + bytes(16))), "is a GGUF file"),
    ],
)
def test_unfit_draft_models_are_refused_before_anything_is_written(command, small, tmp_path, capsys, spoil, cause):
    spoil(draft := shutil.copytree(small, tmp_path / "draft"))
    assert execute(command(tmp_path / "out", "--method", "distill", "--init", draft)) in (1, 2)
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.glob("out*"))


def test_too_little_memory_and_a_missing_method_are_named(command, small, tmp_path, capsys, monkeypatch):
    assert execute(command(tmp_path / "out", "--init", small)) == 2
    assert "use --method distill" in capsys.readouterr().err
    monkeypatch.setattr(job.report.hardware, "available_memory", lambda: 1000)
    assert execute(command(tmp_path / "out", "--method", "distill", "--init", small)) == 1
    assert "give a smaller model as --init" in capsys.readouterr().err
