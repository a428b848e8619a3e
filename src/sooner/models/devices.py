"""Chooses the device and the back end, or says why one cannot be used."""

import gc
import importlib
import logging
from collections.abc import Sequence

import torch

from sooner.backends.base import Backend
from sooner.backends.cpu import CpuBackend
from sooner.backends.reference import ReferenceBackend
from sooner.errors import DeviceError, OptionError, one_line
from sooner.models.architecture import Architecture
from sooner.models.layout import DecoderLayout
from sooner.options import Options
from sooner.system import hardware, openmp

logger = logging.getLogger("sooner")

CPU = torch.device("cpu")
_OLDEST_GPU = (8, 0)


def choose_device(options: Options, natives: Sequence[Architecture]) -> torch.device:
    """`natives` are the models that run on Sooner's own decoder."""
    needs_kernels = natives and options.backend not in ("reference", "transformers")
    is_automatic = options.device == "auto"
    device = _automatic(options) if is_automatic else _available(options.device)
    if not needs_kernels or (device == CPU and options.backend != "triton"):
        return device
    if options.backend == "cpu" or device.type not in ("cpu", "cuda"):
        raise OptionError(f"device {options.device!r} has no native back end; use device=cpu, or backend=transformers")
    if obstacle := _obstacle_to_triton(device, options):
        if not is_automatic or options.backend == "triton":
            raise OptionError(obstacle)
        logger.warning("running on the CPU, since %s", obstacle)
        return CPU
    return device


def limit_pytorch(threads: int | None) -> None:
    """To the threads that were asked for, or to one where a fork has left its OpenMP without the others."""
    if openmp.has_lost_team():
        torch.set_num_threads(1)
    elif threads or openmp.is_forked():  # In a child, this drops a pool whose threads it would wait for at exit.
        torch.set_num_threads(threads or torch.get_num_threads())


def make_backend(device: torch.device, options: Options, threads: int, native: DecoderLayout | None) -> Backend:
    """`native` is the first model that runs on it, if any does."""
    if options.backend == "reference" or native is None:
        return ReferenceBackend(device)
    if device == CPU and options.backend != "triton":
        return CpuBackend(threads)
    _require_working(device, "PyTorch cannot compute on it")
    from sooner.backends.gpu.backend import TritonBackend
    from sooner.models.gpu_check import find_fault

    backend = TritonBackend(device)
    if fault := find_fault(backend, native):
        _require_working(device, "a kernel broke it during the check")
        logger.warning("the GPU kernels failed their check, so plain PyTorch runs instead, far more slowly: %s", fault)
        return ReferenceBackend(device)
    return backend


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return hardware.available_memory()
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def _require_working(device: torch.device, cause: str) -> None:
    """After an illegal address, CUDA refuses PyTorch's own kernels too."""
    try:
        torch.ones(1, device=device).item()
    except Exception as error:
        raise DeviceError(f"{device} is unusable, since {cause} ({one_line(error)[:120]}); use device=cpu") from None


def _automatic(options: Options) -> torch.device:
    if torch.cuda.is_available() and options.backend != "cpu":
        try:
            return _available("cuda")
        except OptionError as error:  # Another program may have filled it, or hold it alone.
            if options.backend == "triton":
                raise
            logger.warning("running on the CPU, since %s", str(error).rpartition(";")[0])
    return CPU


def _available(name: str) -> torch.device:
    """With its index, as tensors report it."""
    try:
        return torch.empty(1, device=name).device
    except Exception as error:
        raise OptionError(f"device {name!r} is not available ({one_line(error)[:80]}); use device=cpu") from None


def _obstacle_to_triton(device: torch.device, options: Options) -> str | None:
    if options.weights == "int16":
        return "the GPU kernels lack weights=int16, which is for CPUs; drop it, or use device=cpu"
    if options.kv_cache_dtype == "int8":
        return "the GPU kernels lack kv_cache_dtype=int8; drop it, or use device=cpu"
    try:
        launch = importlib.import_module("sooner.backends.gpu.launch")
    except (ImportError, AttributeError) as error:
        return (
            f"the GPU kernels need Triton 3.4 or later ({one_line(error)}), which comes with PyTorch 2.8; "
            "install both with: pip install 'torch>=2.8' 'triton>=3.4'"
        )
    if device == CPU:
        return (
            None if launch.IS_INTERPRETED else "backend=triton needs a GPU; or set TRITON_INTERPRET=1 to simulate one"
        )
    if torch.version.hip or torch.cuda.get_device_capability(device) < _OLDEST_GPU:
        name = torch.cuda.get_device_name(device)
        return f"the GPU kernels need NVIDIA's Ampere or later, not a {name}; use device=cpu, or backend=transformers"
    return None
