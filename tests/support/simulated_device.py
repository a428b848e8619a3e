"""A device that is the CPU in disguise. Triton's interpreter alone would hide mixed devices and waits for the GPU."""

import traceback
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

import sooner

DEVICE, CPU = torch.device("xla", 0), torch.device("cpu")
"""Any type will do that nothing else uses."""
_HOST = (CPU, "cpu")
_WAITING = {"tolist", "item", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique", "new_tensor"}


def is_on_device(tensor):
    return getattr(tensor.untyped_storage(), "is_on_device", False)


class SimulatedDevice(TorchFunctionMode):
    """Marks the memory of tensors on `DEVICE`, refuses what CUDA would, and notes in `waits` who would have waited."""

    def __init__(self, patch):
        from sooner.backends.gpu import playback, product_ops, tiles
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
        # The interpreter is too slow for what a GPU tries at start-up.
        patch.setattr(playback.Replay, "_warm_up", lambda _: None)
        patch.setattr(product_ops, "checked_plan", lambda band, use, _: tiles.plan(band, use, tiles.SIZES))

    def __torch_function__(self, function, types, arguments=(), named=None):
        named, name = named or {}, function.__name__
        leaves = tree_leaves((arguments, named))
        places = [is_on_device(one) for one in leaves if isinstance(one, torch.Tensor)]
        if not (any(places) or any(map(_is_device, leaves))):
            return function(*arguments, **named)
        if name == "__get__" and function.__self__.__name__ in ("device", "is_cpu"):
            return {"device": DEVICE, "is_cpu": False}[function.__self__.__name__]
        _refuse_what_cuda_would(name, arguments, leaves)

        if name == "to" and len(places) == 2:
            ends_there = places[1]
        else:
            ends_there = name != "cpu" and not any(
                isinstance(one, str | torch.device) and one in _HOST for one in leaves
            )
        is_moved = name in ("to", "cpu", "tensor", "as_tensor") and ends_there != any(places[:1])
        is_queued = named.get("non_blocking") and ends_there
        is_indexed = name in ("__getitem__", "__setitem__") and any(map(_is_slow_index, _parts(arguments[1])))
        if ((is_moved or _is_mixed(leaves)) and not is_queued) or is_indexed or name in _WAITING:
            self.waits.append(_caller())

        arguments, named = tree_map(lambda one: CPU if _is_device(one) else one, (arguments, named))
        result = function(*arguments, **named)
        result = result.clone() if is_moved else result
        for one in tree_leaves(result) if ends_there and name != "copy_" else ():
            if isinstance(one, torch.Tensor):
                one.untyped_storage().is_on_device = True
        return result


def _refuse_what_cuda_would(name, arguments, leaves):
    assert name not in ("numpy", "__array__"), "NumPy cannot read the device's memory"
    if name in ("__getitem__", "__setitem__"):
        if any(isinstance(part, torch.Tensor) for part in _parts(arguments[1])):
            assert is_on_device(arguments[0]), "the host's tensor is given the device's index"
            assert not _is_mixed([arguments[0], *arguments[2:]]), "the host's values are put at the device's index"
    elif name not in ("copy_", "to"):
        assert not _is_mixed(leaves), f"{name} is given tensors of two devices"


def _is_mixed(leaves):
    """A single number may stay on the host."""
    tensors = [one for one in leaves if isinstance(one, torch.Tensor)]
    return any(map(is_on_device, tensors)) and any(one.ndim and not is_on_device(one) for one in tensors)


def _is_device(value):
    return isinstance(value, torch.device) and value == DEVICE


def _parts(index):
    return index if isinstance(index, tuple) else (index,)


def _is_slow_index(part):
    """A list is first sent to the device, and a mask is counted there."""
    return isinstance(part, list | range) or getattr(part, "dtype", None) == torch.bool


def _caller():
    package = str(Path(sooner.__file__).parent)
    return next((frame.name for frame in reversed(traceback.extract_stack()) if frame.filename.startswith(package)), "")
