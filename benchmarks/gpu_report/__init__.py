"""`make gpu-report`: checks and times the GPU back end on random weights, without a network. See docs/gpu.md."""

import os
from typing import TypeVar

REHEARSAL_VARIABLE = "SOONER_REHEARSAL"
IS_REHEARSAL = bool(os.environ.get(REHEARSAL_VARIABLE))

Size = TypeVar("Size")


def sized(real: Size, tiny: Size) -> Size:
    """A rehearsal runs in Triton's interpreter, where a pass takes about a second."""
    return tiny if IS_REHEARSAL else real
