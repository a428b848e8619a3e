"""Choosing the instruction set of the CPU kernels."""

import os
from pathlib import Path

from sooner import _kernels
from sooner.errors import OptionError

VARIANT_VARIABLE = "SOONER_KERNELS"


def variant_names() -> list[str]:
    """The variants that this processor runs, fastest first."""
    return [variant.name for variant in _kernels.supported_variants()]


def choose_variant() -> _kernels.Variant:
    """The fastest variant, or the one that the environment forces."""
    variants = {variant.name: variant for variant in _kernels.supported_variants()}
    name = os.environ.get(VARIANT_VARIABLE) or next(iter(variants))
    if name not in variants:
        raise OptionError(
            f"{VARIANT_VARIABLE}={name} does not run on this processor; choose from {', '.join(variants)}"
        )
    return variants[name]


def kernels_file() -> Path:
    return Path(_kernels.__file__)
