import sys

import pytest
import torch

from sooner.errors import OptionError
from sooner.loading import devices
from sooner.options import Options

GPU = torch.device("cuda", 0)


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
def test_a_gpu_is_the_default(gpu, options, expected):
    assert devices.choose_device(Options(**options)) == expected


@pytest.mark.parametrize("cause", ["Triton 3.4 or later", "Ampere or later, not a T4"])
def test_an_unusable_gpu_is_explained(gpu, monkeypatch, caplog, cause):
    if "Triton" in cause:
        monkeypatch.setitem(sys.modules, "sooner.backends.gpu.launch", None)
    else:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    with pytest.raises(OptionError, match=cause):
        devices.choose_device(Options(device="cuda"))
    assert devices.choose_device(Options()) == devices.CPU
    assert cause in caplog.text
    assert devices.choose_device(Options(), is_native=False) == GPU


@pytest.mark.parametrize("name", ["cuda:99", "gpu"])
def test_a_missing_device_is_named(name):
    with pytest.raises(OptionError, match=f"{name}' is not available"):
        devices.choose_device(Options(device=name))
