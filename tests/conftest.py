import os
import signal

import pytest
import torch
from hypothesis import settings

from sooner.backends.variants import VARIANT_VARIABLE, variant_names
from sooner.finding.lookup import find_model
from sooner.speculation.draft_choices import SEARCH_VARIABLE
from support.stores import Stores
from support.tiny import save_tiny_model

settings.register_profile("seeded", deadline=None, derandomize=True, database=None)
settings.load_profile("seeded")

# Test models are too small to gain from PyTorch's threads, which crawl on a busy machine.
torch.set_num_threads(1)

# No test, nor any process that it starts, may depend on the models that this machine happens to hold.
os.environ[SEARCH_VARIABLE] = "0"

# A shell starts background jobs with Ctrl-C ignored, which the commands under test would inherit and respect.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=variant_names())
def variant(request, monkeypatch):
    """Runs a test on each kernel variant that this processor supports."""
    monkeypatch.setenv(VARIANT_VARIABLE, request.param)
    return request.param


@pytest.fixture
def stores(tmp_path, monkeypatch):
    """Empty ones, in place of this machine's. `auto` searches them."""
    monkeypatch.delenv(SEARCH_VARIABLE)
    return Stores(tmp_path, monkeypatch)


@pytest.fixture(scope="session")
def smollm_folder():
    return find_model("HuggingFaceTB/SmolLM2-135M-Instruct", progress=False)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny_model(folder)
    return folder
