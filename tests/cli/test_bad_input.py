"""Bad input gets one line with the cause and the remedy."""

import json
from types import SimpleNamespace

import huggingface_hub
import pytest
import safetensors.torch

from sooner.engine.engine import Engine
from sooner.system import hardware
from sooner.weights.room import WORKING_BYTES


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def raising(error):
    def fail(*arguments, **options):
        raise error

    return fail


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["Hi", "--temprature", 1], "--temperature"),
        (["Hi", "--temperature", -1], "at least 0"),
        (["Hi", "--temperature", "nan"], "temperature"),
        (["Hi", "--top-k", "many"], "--top-k"),
        (["Hi", "--threads", 0], "from 1 to"),
        (["Hi", "--weights", "int9"], "did you mean 'int8'"),
        (["Hi", "--draft", "sufix"], "did you mean 'suffix'"),
        (["Hi", "there"], "sooner run --help"),
        (["Hi", "--input", "x"], "exclude each other"),
        (["Hi", "--raw", "--system", "x"], "exclude each other"),
        (["Hi", "--prediction", "x", "--prediction-file", "y"], "exclude each other"),
        (["Hi", "--prediction-file", "absent.txt"], "absent.txt"),
        (["--input", "absent.jsonl"], "absent.jsonl"),
        ([], "prompt is empty"),
    ],
)
def test_options_are_checked_before_the_model_is_looked_for(run, tmp_path, arguments, phrase):
    run(*arguments, model=tmp_path / "absent").assert_refused(phrase)


def test_usage_errors(sooner):
    sooner("rum").assert_refused("rum", "sooner --help")
    sooner("run").assert_refused("MODEL")


def test_unknown_folder(run, own_model):
    run("Hi", model=f"{own_model}l").assert_refused("no folder", f"did you mean '{own_model}'")


def test_unknown_model_and_no_network(run, monkeypatch):
    response = SimpleNamespace(headers={}, request=None, status_code=404)
    not_found = huggingface_hub.errors.RepositoryNotFoundError("404", response=response)
    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", raising(not_found))
    run("Hi", model="nobody/nothing").assert_refused("nobody/nothing", "check the spelling")
    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", raising(ConnectionError("no route")))
    run("Hi", model="nobody/nothing").assert_refused("check the network")


def test_damaged_weights(run, own_model):
    path = own_model / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    del tensors["model.norm.weight"]
    path.write_bytes(safetensors.torch.save(tensors))
    run("Hi", model=own_model).assert_refused("lacks the tensor model.norm.weight")
    path.write_bytes(path.read_bytes()[:-100])
    run("Hi", model=own_model).assert_refused("truncated", "download it again")
    path.unlink()
    run("Hi", model=own_model).assert_refused("no .safetensors weights")


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"model_type": "t5", "architectures": ["T5Model"]}, "T5Model"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantised with bitsandbytes"),
    ],
)
def test_unsupported_models(run, own_model, change, phrase):
    edit_json(own_model / "config.json", lambda config: config.update(change))
    run("Hi", model=own_model).assert_refused(phrase)


def test_a_prompt_beyond_the_context(run):
    run("x" * 600, "--raw", "--quiet").assert_refused("600 tokens", "512", "shorten")


def test_a_draft_model_with_another_tokenizer(run, own_model):
    edit_json(own_model / "tokenizer.json", lambda tokenizer: tokenizer["model"]["vocab"].update(a=98, b=97))
    run("Hi", "--draft", own_model).assert_refused("another tokenizer", "same family")


def test_too_little_memory(run, monkeypatch):
    run("Hi", "--kv-cache-gb", 10**6).assert_refused("kv_cache_gb", "lower it")
    monkeypatch.setattr(Engine, "_run", raising(MemoryError()))
    run("Hi", "--quiet").assert_refused("memory ran out")
    monkeypatch.setattr(hardware, "available_memory", lambda: WORKING_BYTES + 200_000)
    run("Hi").assert_refused("GB of memory", "weights=int8")


def test_unknown_kernels(run, monkeypatch):
    monkeypatch.setenv("SOONER_KERNELS", "quantum")
    run("Hi").assert_refused("SOONER_KERNELS", "portable")
