from functools import cache

import pytest

from support.lora import save_adapter
from support.tiny import save_tiny_model


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """Gives the folder and the module of a tiny model."""

    @cache
    def make(kind="llama", **settings):
        folder = tmp_path_factory.mktemp("base")
        return folder, save_tiny_model(folder, kind, **settings)

    return make


@pytest.fixture(scope="session")
def adapter(base, tmp_path_factory):
    """The folder and the module of one for `base()`."""
    folder = tmp_path_factory.mktemp("adapter")
    return folder, save_adapter(base()[1], folder)
