from gpu_report.shapes import families as real_models

from sooner.models.registry import families
from support.compiling import checks_for

TestAmpereAndHopper = checks_for(80, 90)


def test_every_family_has_a_real_model():
    assert {config["model_type"] for config in real_models().values()} == set(families())
