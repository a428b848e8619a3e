import pytest

from sooner.models.registry import families
from support.gguf_models import FIXED, convert
from support.tiny import save_tiny_model


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """Gives the folder of a family's first sample, and copies of its metadata and tensors."""
    made = {}

    def make(kind="llama"):
        if kind not in made:
            settings = next(iter(families()[kind][0].samples.values())) | FIXED.get(kind, {})
            save_tiny_model(folder := tmp_path_factory.mktemp(kind), kind, **settings)
            made[kind] = (folder, *convert(folder))
        folder, metadata, tensors = made[kind]
        return folder, dict(metadata), dict(tensors)

    return make
