"""Under device=auto, a model that the GPU turns out unable to hold or to run starts again on the CPU."""

import gc
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

import torch

from sooner.errors import DeviceError
from sooner.models.devices import CPU
from sooner.options import Options

logger = logging.getLogger("sooner")

Result = TypeVar("Result")
Start = Callable[[Options, Callable[[torch.device], None]], Result]
"""It tells the function which device it is about to load weights onto."""


def with_cpu_in_reserve(start: Start[Result], options: Options) -> Result:
    devices: list[torch.device] = []
    is_free_to_choose = options.device == "auto" and options.backend != "triton" and options.tensor_parallel == 1
    try:
        return start(options, devices.append)
    except DeviceError as error:
        if not is_free_to_choose or devices in ([], [CPU]):
            raise
        logger.warning("running on the CPU, far more slowly, since the GPU cannot: %s", str(error))
    gc.collect()  # Only now has the traceback let go of what was loaded.
    with suppress(RuntimeError):  # After a kernel's fault, CUDA refuses every call.
        torch.cuda.empty_cache()
    return start(replace(options, device="cpu"), devices.append)
