"""Finds and opens a learned drafter's weights, which may be pickled."""

import pickle
from collections.abc import Collection
from pathlib import Path

import torch

from sooner.errors import ModelError, one_line
from sooner.finding.folder import PICKLED_FILE, read_json, weight_files
from sooner.weights import opening
from sooner.weights.checkpoint import TYPES, Checkpoint

_TELLING_KEYS = ("speculators_model_type", "draft_vocab_size", "eagle_config", "dflash_config", "target_layer_ids")
_TELLING_CLASSES = ("eagle", "dflash", "dspark", "gemma4assistant", "gemma4unifiedassistant")
_TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}


def is_learned_drafter(folder: Path) -> bool:
    """From its configuration, or else from its tensors, if they are there."""
    if folder.is_file():
        return False
    config = read_json(folder / "config.json")
    classes = str(config.get("architectures")).lower()
    if any(key in config for key in _TELLING_KEYS) or any(name in classes for name in _TELLING_CLASSES):
        return True
    if (folder / "tokenizer.json").exists() and config.get("num_hidden_layers") != 1:
        return False  # A language model, which need not be opened.
    try:
        with open_checkpoint(folder) as checkpoint:
            return "fc.weight" in checkpoint
    except ModelError:
        return False


def open_checkpoint(folder: Path) -> Checkpoint:
    is_pickled = weight_files(folder, pickled=True)[0].name == PICKLED_FILE
    return _PickledCheckpoint(folder) if is_pickled else opening.open_checkpoint(folder)


class _PickledCheckpoint(Checkpoint):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        path = folder / PICKLED_FILE
        try:
            tensors = torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise ModelError(f"{path} holds more than tensors, and is not run; use a safetensors copy of it") from None
        except (RuntimeError, EOFError, OSError) as error:
            raise ModelError(f"{path} is truncated or damaged ({one_line(error)[:100]}); download it again") from None
        if not isinstance(tensors, dict) or not all(isinstance(tensor, torch.Tensor) for tensor in tensors.values()):
            raise ModelError(f"{path} is not a table of tensors; save the model's state_dict alone")
        self._tensors: dict[str, torch.Tensor] = tensors

    @property
    def names(self) -> Collection[str]:
        return self._tensors.keys()

    def stored_type(self, name: str) -> str:
        dtype = self._tensors[self._present(name)].dtype
        return _TYPE_NAMES.get(dtype, str(dtype))

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._tensors[self._present(name)].shape)

    def read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        self._check_shape(name, shape)
        return self._tensors[name].detach().clone()
