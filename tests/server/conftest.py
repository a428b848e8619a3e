import pytest
import torch

from support.servers import Server
from support.tiny import save_tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    save_tiny_model(folder, dtype=torch.bfloat16, max_position_embeddings=60_000)
    return folder


@pytest.fixture(scope="session")
def server(tiny, tmp_path_factory):
    with Server(tiny, tmp_path_factory.mktemp("log") / "log", "--draft-tokens", 8) as server:
        yield server
    assert "error" not in server.log.read_text()


@pytest.fixture
def start(tiny, tmp_path):
    return lambda *flags, **options: Server(tiny, tmp_path / "log", *flags, **options)
