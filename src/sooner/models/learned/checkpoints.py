"""Finds and opens a learned drafter's weights, which may be pickled."""

import pickle
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from sooner.errors import ModelError, one_line
from sooner.weights.checkpoint import Checkpoint
from sooner.weights.folder import PICKLED_FILE, read_json, weight_files

_TELLING_KEYS = ("speculators_model_type", "draft_vocab_size", "eagle_config", "dflash_config", "target_layer_ids")
_TYPE_NAMES = {
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.bool: "BOOL",
}


def is_learned_drafter(folder: Path) -> bool:
    """From its configuration, or else from its tensors, if they are there."""
    config = read_json(folder / "config.json")
    classes = str(config.get("architectures")).lower()
    if any(key in config for key in _TELLING_KEYS) or any(name in classes for name in ("eagle", "dflash", "dspark")):
        return True
    if (folder / "tokenizer.json").exists() and config.get("num_hidden_layers") != 1:
        return False  # A language model, which need not be opened.
    try:
        with open_checkpoint(folder) as checkpoint:
            return "fc.weight" in checkpoint
    except ModelError:
        return False


def open_checkpoint(folder: Path) -> Checkpoint:
    return (
        _PickledCheckpoint(folder) if weight_files(folder, pickled=True)[0].name == PICKLED_FILE else Checkpoint(folder)
    )


class _PickledCheckpoint(Checkpoint):
    def __init__(self, folder: Path) -> None:
        self.folder, self._opened, path = folder, ExitStack(), folder / PICKLED_FILE
        try:
            tensors = torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise ModelError(f"{path} holds more than tensors, and is not run; use a safetensors copy of it") from None
        except (RuntimeError, EOFError, OSError) as error:
            raise ModelError(f"{path} is truncated or damaged ({one_line(error)[:100]}); download it again") from None
        if not isinstance(tensors, dict) or not all(isinstance(tensor, torch.Tensor) for tensor in tensors.values()):
            raise ModelError(f"{path} is not a table of tensors; save the model's state_dict alone")

        def describe(name: str) -> Any:
            dtype, shape = tensors[name].dtype, tensors[name].shape
            return SimpleNamespace(get_dtype=lambda: _TYPE_NAMES.get(dtype, str(dtype)), get_shape=lambda: shape)

        file = SimpleNamespace(get_slice=describe, get_tensor=lambda name: tensors[name].detach().clone())
        self._files = dict.fromkeys(tensors, file)

    def read_runs(self, name: str, shape: tuple[int, ...], rows: range) -> Iterator[torch.Tensor]:
        yield self.read(name, shape).flatten(0, -2)[rows.start : rows.stop]
