import pytest

from support.learned import KINDS, save_drafter
from support.tiny import save_tiny_model


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    save_tiny_model(folder := tmp_path_factory.mktemp("target"), num_hidden_layers=8)
    return folder


@pytest.fixture(params=KINDS)
def drafter(request, tmp_path):
    return save_drafter(tmp_path / "learned", request.param)
