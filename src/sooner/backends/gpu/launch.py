"""How kernels are started, on a GPU or in Triton's interpreter."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from sooner.errors import DeviceError

IS_INTERPRETED = bool(triton.knobs.runtime.interpret)
_INTERPRETED = tl.constexpr(IS_INTERPRETED)


def mend_interpreter() -> None:
    """Before Triton 3.7 it reads a loop's bounds with `int(array)`, which NumPy refuses from 2.4 on."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_rightly(tensor: Any, *scope: Any) -> None:
        patch(tensor, *scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter._patch_lang_tensor = patch_rightly


if IS_INTERPRETED and tuple(map(int, triton.__version__.split(".")[:2])) < (3, 7):
    mend_interpreter()


class Launch:
    """A kernel with its arguments, which stay alive as long as it does."""

    def __init__(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        self.kernel, self.grid, self.arguments = kernel, grid, arguments
        # A formula that stands in two kernels must round alike in both.
        self.constants = {"enable_fp_fusion": False, **constants}

    def run(self) -> None:
        self.kernel[self.grid](*self.arguments, **self.constants)


class Call(NamedTuple):
    """Work that PyTorch queues between two kernels. A CUDA graph captures it with them."""

    function: Callable[[torch.Tensor], None]
    rows: torch.Tensor

    def run(self) -> None:
        self.function(self.rows)


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """Triton launches on the calling thread's current GPU."""
    try:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext(), np.errstate(all="ignore"):
            yield
    except torch.OutOfMemoryError:
        raise DeviceError(
            "the GPU's memory ran out; lower kv_cache_gb, max_batch or chunk_size, or use weights=int8"
        ) from None


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    if _INTERPRETED:  # Its own product cannot take bfloat16, and rounds a row by its place in the tile.
        sums += tl.sum(a.to(tl.float32)[:, :, None] * b.to(tl.float32)[None, :, :], 1)
    elif a.dtype == tl.float32:
        sums = tl.dot(a, b, sums, input_precision="ieee")
    else:
        sums = tl.dot(a, b, sums)
    return sums
