import pytest
import torch

from support import scripted
from support.servers import ForkedServer, Server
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


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    """A scripted model with reasoning, calls and fill-in-the-middle, behind two keys and a recorder."""
    folder = tmp_path_factory.mktemp("agent")
    scripted.save_model(folder / "model")
    flags = ("--api-key", "first", "--api-key", "second", "--record", folder / "record", "--served-model-name", "own")
    with Server(folder / "model", folder / "log", *flags, key="first", program=scripted.PROGRAM) as server:
        server.record = folder / "record"
        yield server
    assert "failed with" not in server.log.read_text()


@pytest.fixture
def start(tiny, tmp_path):
    return lambda *flags, **options: ForkedServer(tiny, tmp_path / "log", *flags, **options)


@pytest.fixture
def start_command(tiny, tmp_path):
    """For tests of signals, children and exit statuses."""
    return lambda *flags, **options: Server(tiny, tmp_path / "log", *flags, **options)
