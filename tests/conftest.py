import gc
import os
import signal
import sys

import pytest
import torch
from hypothesis import settings

from sooner.backends.variants import VARIANT_VARIABLE, variant_names
from sooner.finding.lookup import find_model
from sooner.speculation.draft_choices import SEARCH_VARIABLE
from sooner.system.imports import without_collecting
from support.forked import Forked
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

# Many container images set this, and then each process that a test starts would compile Sooner anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# Every file is one worker's job. With the long ones first, both workers end together.
FIRST = tuple(f"tests/{name}" for name in ("verifiers", "families", "learned", "train", "parallel", "server", "test_"))


def pytest_configure(config):
    config.option.loadscopereorder = False  # It would put the files with the most tests first.
    config.addinivalue_line(
        "markers", "where(holds): keeps the combinations of parameters for which this function holds"
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Modules and tests stay to the end, so searching them for garbage is wasted."""
    with without_collecting():
        result = yield
        gc.freeze()
    return result


def pytest_collection_modifyitems(items):
    items[:] = [
        item for item in items if all(one.kwargs["holds"](**item.callspec.params) for one in item.iter_markers("where"))
    ]
    items.sort(key=lambda item: (not item.nodeid.startswith(FIRST), item.path))


@pytest.fixture
def forked_ranks(monkeypatch):
    monkeypatch.setattr(
        "sooner.parallel.children.start_module", lambda module, arguments, *_, **__: Forked(module, arguments)
    )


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
