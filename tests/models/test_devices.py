import json
import sys

import pytest
import torch

from sooner.errors import OptionError
from sooner.models import devices
from sooner.models.architecture import Architecture
from sooner.models.sources import inspect_model
from sooner.options import Options
from support.tiny import save_tiny_tokenizer

GPU = torch.device("cuda", 0)


@pytest.fixture
def outline(tmp_path):
    def read(model_type):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
        return Architecture.from_folder(tmp_path)

    return read


@pytest.fixture
def gpu(monkeypatch):
    """PyTorch reports one, and the kernels' module is a stand-in."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "T4")
    monkeypatch.setattr(devices, "_available", lambda name: GPU if name == "cuda" else torch.device(name))
    monkeypatch.setitem(sys.modules, "sooner.backends.gpu.launch", sys)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, GPU),
        ({"backend": "transformers"}, GPU),
        ({"backend": "cpu"}, devices.CPU),
        ({"device": "cpu"}, devices.CPU),
    ],
)
def test_a_gpu_is_the_default(gpu, outline, options, expected):
    assert devices.choose_device(Options(**options), [outline("llama")]) == expected


@pytest.mark.parametrize("cause", ["Triton 3.4 or later", "Ampere or later, not a T4"])
def test_an_unusable_gpu_is_explained(gpu, outline, monkeypatch, caplog, cause):
    if "Triton" in cause:
        monkeypatch.setitem(sys.modules, "sooner.backends.gpu.launch", None)
    else:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    with pytest.raises(OptionError, match=cause):
        devices.choose_device(Options(device="cuda"), [outline("llama")])
    assert devices.choose_device(Options(), [outline("llama")]) == devices.CPU
    assert cause in caplog.text
    assert devices.choose_device(Options(), []) == GPU


def test_a_gpu_that_is_taken_is_passed_over(outline, monkeypatch, caplog):
    def refuse(*_, **__):
        raise RuntimeError("CUDA error: device is busy")

    natives = [outline("llama")]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "empty", refuse)
    assert devices.choose_device(Options(), natives) == devices.CPU
    assert "device is busy" in caplog.text
    with pytest.raises(OptionError, match="device is busy"):
        devices.choose_device(Options(backend="triton"), natives)


@pytest.mark.parametrize("name", ["cuda:99", "gpu"])
def test_a_missing_device_is_named(name):
    with pytest.raises(OptionError, match=f"{name}' is not available"):
        devices.choose_device(Options(device=name), [])


@pytest.mark.parametrize(("name", "value"), [("kv_cache_dtype", "int8"), ("weights", "int16")])
def test_some_formats_are_for_the_cpu(gpu, outline, caplog, name, value):
    with pytest.raises(OptionError, match=f"{name}={value}.*device=cpu"):
        devices.choose_device(Options(**{name: value}, device="cuda"), [outline("llama")])
    assert devices.choose_device(Options(**{name: value}), [outline("llama")]) == devices.CPU
    assert f"{name}={value}" in caplog.text


@pytest.mark.parametrize("kind", ["mixtral", "gemma3_text", "qwen4_text"])
def test_every_kind_of_family_runs_natively_on_the_gpu(gpu, tmp_path, kind):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    save_tiny_tokenizer(tmp_path)
    architecture = inspect_model(tmp_path, "auto", Options()).architecture
    assert architecture.family.model_type == kind
    assert devices.choose_device(Options(), [architecture]) == GPU
