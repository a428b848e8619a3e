"""A GGUF file as the model that it was converted from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sooner.errors import ModelError, OptionError
from sooner.finding.lookup import model_name
from sooner.weights.checkpoint import TYPES
from sooner.weights.gguf.architectures import DIALECTS
from sooner.weights.gguf.header import Header, read_header
from sooner.weights.gguf.keys import Keys, UnsupportedError
from sooner.weights.gguf.names import Names
from sooner.weights.gguf.table_file import TABLE, with_table
from sooner.weights.gguf.views import View, find_views

_NOT_MODELS = {
    "mmproj": "a projector of images or sounds (mmproj); give the language model's file",
    "adapter": "a LoRA adapter in GGUF, which is not supported; use a file that it is merged into, or its PEFT folder",
    "imatrix": "an importance matrix; give the model's file",
}


class GgufModel(NamedTuple):
    header: Header
    settings: Mapping[str, Any]
    """Its config.json."""
    names: Names
    views: Mapping[str, View]

    @property
    def is_quantised(self) -> bool:
        return any(view.info.type not in TYPES for view in self.views.values())


def read_model(path: Path) -> GgufModel:
    header = read_header(path)
    architecture = str(header.metadata.get("general.architecture"))
    kind = "mmproj" if architecture == "clip" else str(header.metadata.get("general.type"))
    if kind in _NOT_MODELS:
        raise ModelError(f"{model_name(path)} is {_NOT_MODELS[kind]}")
    if architecture not in DIALECTS:
        raise ModelError(
            f"{model_name(path)} has the GGUF architecture {architecture!r:.60}; "
            f"use the model's safetensors, or a file of {', '.join(DIALECTS)}"
        )
    if not header.tensors.keys() - {TABLE}:
        raise ModelError(f"{model_name(path)} holds only a vocabulary or a table; give the model's own file")
    try:
        return _translate(header, architecture)
    except UnsupportedError as error:
        raise unsupported(path, error) from None
    except OptionError as error:
        raise inconsistent(path, error) from None


def unsupported(path: Path, cause: object) -> ModelError:
    return ModelError(
        f"{model_name(path)} has {cause}, which is not supported; use another GGUF file of it, or its safetensors"
    )


def inconsistent(path: Path, cause: object) -> ModelError:
    return ModelError(f"{model_name(path)} is inconsistent ({cause}); download it again, or use another file")


def _translate(header: Header, architecture: str) -> GgufModel:
    dialect, keys = DIALECTS[architecture], Keys(header, architecture)
    if keys.layers < keys.blocks and not any(name.startswith("blk.0.") for name in header.tensors):
        raise UnsupportedError("an MTP head without its model")
    settings = dialect.read(keys)
    keys.refuse_unread()
    if (settings.get("hidden_size_per_layer_input") or settings.get("ple_layer_ids")) and TABLE not in header.tensors:
        header = with_table(header, architecture)
    names = Names(dialect.names, keys.layers)
    for name in header.tensors:  # They would pass for an unused MTP head.
        if name.startswith(f"blk.{keys.blocks}."):
            raise OptionError(f"{name!r:.80} lies beyond its {keys.blocks} layers")
    return GgufModel(header, settings, names, find_views(header.tensors, dialect, names, settings))
