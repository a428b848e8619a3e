import pytest

from support.tiny import save_tiny_model


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    """Fewer KV heads than four ranks, biases everywhere, and a vocabulary and an MLP that do not divide evenly."""
    settings = {"num_hidden_layers": 8, "intermediate_size": 160, "attention_bias": True, "mlp_bias": True}
    save_tiny_model(folder := tmp_path_factory.mktemp("target"), **settings)
    return folder
