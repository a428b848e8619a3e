"""Every sample of every registered family is a subject, so a new family file is tested by being there."""

from functools import cache

import pytest

from sooner.models.registry import families
from support.tiny import save_tiny_model

SAMPLES = [(kind, name) for kind, (family, _) in families().items() for name in family.samples or ["plain"]]


class Sample:
    def __init__(self, kind, name, folder):
        self.family, self.folder = families()[kind][0], folder
        self.settings = self.family.samples.get(name, {})
        self.reference = save_tiny_model(folder, kind, **self.settings)


@pytest.fixture(scope="session")
def sample_of(tmp_path_factory):
    """pytest keeps a fixture for one parameter at a time, so each file would make all samples again."""
    return cache(lambda kind, name: Sample(kind, name, tmp_path_factory.mktemp("family")))


@pytest.fixture(scope="session", params=SAMPLES, ids=": ".join)
def sample(request, sample_of):
    return sample_of(*request.param)
