"""A device that is the CPU in disguise. Triton's interpreter alone would hide mixed devices and waits for the GPU."""

import traceback
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

import sooner

DEVICE, CPU = torch.device("xla", 0), torch.device("cpu")
"""Any type will do that nothing else uses."""
_READS = {"tolist", "item", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique", "equal"}
_CROSSES = {"copy_", "to", "__getitem__", "__setitem__"}


def is_on_device(tensor):
    return getattr(tensor.untyped_storage(), "is_on_device", False)


class SimulatedDevice(TorchFunctionMode):
    """Marks the memory of tensors on `DEVICE`, refuses what CUDA would, and notes in `waits` who would have waited."""

    def __init__(self, patch):
        from sooner.backends.gpu.launch import Launch

        super().__init__()
        self.waits = []
        run = Launch.run

        def launch_on_device(launch):
            with torch._C.DisableTorchFunction():
                tensors = [one for one in tree_leaves(launch.arguments) if isinstance(one, torch.Tensor)]
                assert all(map(is_on_device, tensors)), f"{launch.kernel.__name__} is given the host's memory"
                run(launch)

        patch.setattr(Launch, "run", launch_on_device)
        patch.setattr("sooner.loading.assembly.choose_device", lambda *_: DEVICE)

    def __torch_function__(self, function, types, arguments=(), named=None):
        name, leaves = function.__name__, tree_leaves((arguments, named or {}))
        tensors = [one for one in leaves if isinstance(one, torch.Tensor)]
        devices = [one for one in leaves if isinstance(one, torch.device)] + [CPU] * (
            name == "cpu" or _names_cpu(leaves)
        )
        was_there = any(map(is_on_device, tensors))
        if not (was_there or DEVICE in devices):
            return function(*arguments, **named or {})
        if name == "__get__" and function.__self__.__name__ in ("device", "is_cpu", "is_cuda"):
            return {"device": DEVICE, "is_cpu": False, "is_cuda": False}[function.__self__.__name__]
        assert name not in ("numpy", "__array__"), "NumPy cannot read the device's memory"
        is_mixed = was_there and any(one.ndim and not is_on_device(one) for one in tensors)
        assert not is_mixed or name in _CROSSES, f"{name} is given tensors of two devices"
        assert name != "__getitem__" or is_on_device(tensors[0]), "the host's tensor is given the device's index"
        ends_there = DEVICE in devices if devices else was_there
        is_moved = name in ("to", "cpu", "tensor", "as_tensor") and ends_there != was_there
        is_indexed = name in ("__getitem__", "__setitem__") and _is_slow_index(arguments[1])
        is_queued = (named or {}).get("non_blocking") and ends_there
        if ((is_mixed or is_moved) and not is_queued) or is_indexed or name in (*_READS, "new_tensor"):
            self.waits.append(_caller())

        arguments, named = tree_map(lambda one: CPU if _is_device(one) else one, (arguments, named))
        result = function(*arguments, **named or {})
        result = result.clone() if is_moved else result
        if ends_there and name != "copy_":
            for one in tree_leaves(result):
                if isinstance(one, torch.Tensor):
                    one.untyped_storage().is_on_device = True
        return result


def _is_device(value):
    return isinstance(value, torch.device) and value == DEVICE


def _names_cpu(leaves):
    return any(isinstance(one, str) and one == "cpu" for one in leaves)


def _is_slow_index(index):
    """A list is first sent to the device, and a mask is counted there."""
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(one, list | range) or getattr(one, "dtype", None) == torch.bool for one in parts)


def _caller():
    package = str(Path(sooner.__file__).parent)
    return next((frame.name for frame in reversed(traceback.extract_stack()) if frame.filename.startswith(package)), "")
