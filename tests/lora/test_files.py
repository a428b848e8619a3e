"""What lies in an adapter's folder: what is taken from it, and what is refused."""

import importlib.util
import itertools
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from sooner import ModelError, OptionError, SamplingParams
from sooner.cli.main import execute
from support.learned import load
from support.lora import save_adapter
from support.quantised import gptq, quantise

QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"
HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def own(adapter, tmp_path):
    return shutil.copytree(adapter[0], tmp_path / "adapter")


def change_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type='SEQ_CLS'"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights='pissa_niter_4'"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"lora_bias": True}, "lora_bias=True"),
        ({"next_years_idea": 0.5}, "next_years_idea=0.5"),
        ({"use_dora": True}, "the tensors lora_A and lora_B"),
        ({"use_rslora": "no"}, "use_rslora cannot be"),
        ({"r": 4}, r"in shape .* where the model and r imply"),
        ({"r": 0}, "r must be"),
        ({"lora_alpha": None}, "lora_alpha must be"),
        ({"rank_pattern": {"(": 3}}, "correct the file"),
        ({"base_model_name_or_path": None}, "names no base_model_name_or_path; give the base model, with lora="),
        ({"base_model_name_or_path": "/moved/away"}, "needs its base.*/moved/away.*with lora="),
    ],
)
def test_settings_are_refused_by_name(own, changes, cause):
    change_config(own, **changes)
    with pytest.raises(ModelError, match=cause):
        load(own)


def test_unknown_settings_that_are_off_do_no_harm(own):
    change_config(own, next_years_config=None, use_next_years_idea=False)
    with load(own) as llm:
        assert f"with LoRA {own}: " in llm.settings


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda old: {name.replace("layers.1", "layers.7"): one for name, one in old.items()}, r"layers\.7"),
        (lambda old: {name.replace(".layers.", ".h."): one for name, one in old.items()}, r"\.h\."),
        (lambda old: old | {f"{QUERIES}.bias": torch.ones(64)}, r"q_proj.*bias"),
        (lambda old: old | {"base_model.model.score.weight": torch.ones(2, 64)}, r"score\.weight"),
        (lambda old: old | {"base_model.model.model.norm.weight": torch.ones(9)}, r"norm\.weight"),
        (lambda old: {"base_model.model.model.visual.x.lora_A.weight": torch.ones(3, 9)}, "no tensor for the language"),
    ],
)
@pytest.mark.parametrize("backend", ["auto", "transformers"])
def test_every_tensor_must_find_its_place(own, change, cause, backend):
    save_file(change(load_file(path := own / "adapter_model.safetensors")), path)
    with pytest.raises(ModelError, match=f"{cause}.*the model that it was trained on"):
        load(own, backend=backend)


def test_files_that_are_missing_or_cut_short(base, own):
    weights = own / "adapter_model.safetensors"
    for lora, cause in (
        (weights, "is a file"),
        (own.parent, f"did you mean '{own}'"),
        (base()[0], "no adapter_config"),
    ):
        with pytest.raises(ModelError, match=cause):
            load(base()[0], lora=lora)
    with pytest.raises(OptionError, match="an engine takes one"):
        load(own, lora=own)
    with pytest.raises(OptionError, match="a loaded model runs as it is"):
        load(base()[1], lora=own)
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(ModelError, match=r"adapter_model\.safetensors is truncated"):
        load(own)
    weights.rename(own / "adapter_model.bin")
    with pytest.raises(ModelError, match=r"lacks adapter_model\.safetensors"):
        load(own)


def test_experts_that_are_stored_quantised(base, tmp_path):
    folder, module = base("mixtral", num_local_experts=3)
    quantise(folder, tmp_path / "base", gptq())
    save_adapter(module, tmp_path / "adapter")
    with pytest.raises(ModelError, match="changes experts that are stored in GPTQ4"):
        load(tmp_path / "base", lora=tmp_path / "adapter")


def test_transformers_needs_peft(own, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "peft" else find(name))
    load(own).close()
    with pytest.raises(ModelError, match="pip install peft"):
        load(own, backend="transformers")


def test_its_template_tokenizer_and_defaults_come_first(base, own):
    def prompt_and_ends():
        with load(own) as llm:
            [reply] = llm.chat(HELLO, SamplingParams(max_tokens=1))
            return llm.tokenizer.decode(reply.prompt_token_ids), llm.tokenizer.eos_token_id, llm.default_params.top_k

    (own / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    assert prompt_and_ends() == ("Q: Hi", 258, 0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base()[0], eos_token="<|endoftext|>")
    tokenizer.chat_template = "User: {{ messages[0].content }}"
    tokenizer.save_pretrained(own)
    (own / "generation_config.json").write_text('{"do_sample": true, "top_k": 7}')
    assert prompt_and_ends() == ("User: Hi", 256, 7)


def test_results_and_caches_of_another_adapter_are_not_used(base, own, tmp_path, capsys, monkeypatch):
    scores = itertools.count(1)  # One step teaches nothing, and only a drafter that improves is written.
    monkeypatch.setattr("sooner.train.lessons.FeatureLessons.score", lambda *_: next(scores))
    (data := tmp_path / "data.jsonl").write_text("".join(f'{{"prompt": "{word}"}}\n' for word in "abcdefgh"))
    flags = ["--raw", "--max-tokens", 6, "--threads", 1, "--kv-cache-gb", 0.01]
    batch = ["run", base()[0], "--input", data, "--output", tmp_path / "out.jsonl", *flags]
    train = ["train", base()[0], "--data", data, "--out", tmp_path / "drafter", "--epochs", 1, *flags]
    for command in (batch, train):
        assert execute([*map(str, [*command, "--lora", own])]) == 0
    assert "--lora" in (tmp_path / "drafter/README.md").read_text()
    assert execute([*map(str, [*train, "--lora", own, "--weights", "int8"])]) == 1
    assert "another weight format (auto, not int8)" in capsys.readouterr().err
    save_adapter(base()[1], own, seed=1)
    for command in (batch, train):
        for lora in ([], ["--lora", own]):
            assert execute([*map(str, [*command, *lora])]) == 1
            assert "model" in capsys.readouterr().err.splitlines()[-1]
