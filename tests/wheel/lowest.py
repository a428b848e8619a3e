"""Prints pip constraints that hold each requirement in pyproject.toml at its lower bound."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement


def lower_bounds():
    """All but the developers' tools must have one."""
    settings = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    extras = settings["project"]["optional-dependencies"]
    lines = [*settings["build-system"]["requires"], *settings["project"]["dependencies"]]
    lines += [line for name, extra in extras.items() if name != "dev" for line in extra]
    bounds = {}
    for requirement in map(Requirement, lines):
        [bounds[requirement.name]] = [bound.version for bound in requirement.specifier if bound.operator == ">="]
    return bounds


if __name__ == "__main__":
    for name, version in lower_bounds().items():
        print(f"{name}=={version}")
