"""The files in a model's folder: its JSON files, and which files hold its weights."""

import json
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sooner.errors import ModelError, one_line

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
PICKLED_FILE = "pytorch_model.bin"


def read_json(path: Path) -> dict[str, Any]:
    """The object in one of a model's JSON files."""
    try:
        content = json.loads(path.read_bytes())  # From bytes, json recognises a BOM and UTF-16.
    except FileNotFoundError:
        raise ModelError(f"{path.parent} has no {path.name}; give the folder of a Hugging Face model") from None
    except OSError as error:
        raise ModelError(f"cannot read {path} ({error.strerror}); check the file and its permissions") from None
    except (ValueError, RecursionError) as error:
        raise explain_damage(path, f"is not valid JSON ({one_line(error)})") from None
    if not isinstance(content, dict):
        raise explain_damage(path, "does not hold a JSON object")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def config_levels(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """A configuration, and then that of the language model which it wraps, if it has one."""
    return [config, text] if isinstance(text := config.get("text_config"), dict) else [config]


def stated_dtype(config: Mapping[str, Any]) -> str:
    """Empty if it states none."""
    stated = (level.get(key) for level in config_levels(config) for key in ("dtype", "torch_dtype"))
    return str(next(filter(None, stated), ""))


def explain_damage(path: Path, fault: str) -> ModelError:
    """The error for a file that exists but cannot be parsed."""
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            return ModelError(f"{path} is only a Git LFS pointer; run `git lfs pull` in {path.parent}")
    # Deleting a link in the Hub's cache would leave the damaged file, to be linked again.
    culprit = path.resolve() if path.is_symlink() else "it"
    return ModelError(f"{path} {fault}; delete {culprit} and download it again")


def weight_files(folder: Path, *, pickled: bool = False) -> list[Path]:
    """The safetensors files that make up the model in `folder`, whether or not every shard is there."""
    present = [path.name for path in folder.glob("*") if path.exists()]
    return [folder / name for name in choose_weights(str(folder), present, lambda name: folder / name, pickled)]


def has_weights(folder: Path, pickled: bool = True) -> bool:
    with suppress(ModelError):
        return all(path.exists() for path in weight_files(folder, pickled=pickled))
    return False


def choose_weights(model: str, names: Collection[str], fetch: Callable[[str], Path], pickled: bool) -> list[str]:
    """Follows transformers' naming, which passes over copies such as consolidated.safetensors and original/."""
    if SINGLE_FILE in names:
        return [SINGLE_FILE]
    if SHARD_INDEX in names:
        index = fetch(SHARD_INDEX)
        weight_map = read_json(index).get("weight_map")
        shards = list(weight_map.values()) if isinstance(weight_map, dict) else []
        if not shards or not all(isinstance(shard, str) and Path(shard).name == shard for shard in shards):
            raise explain_damage(index, "has no weight_map of files in its own folder")
        return sorted(set(shards))
    if pickled and PICKLED_FILE in names:
        return [PICKLED_FILE]
    raise ModelError(f"{model} {explain_format(names)}")


def explain_format(names: Collection[str]) -> str:
    suffixes = {Path(name).suffix for name in names}
    if ".safetensors" in suffixes:
        return f"lacks {SINGLE_FILE}, its index or config.json; use a whole model as transformers saves it"
    if ".gguf" in suffixes:
        return "has only GGUF files, of encoders or drafters; give the folder or Hub name of the model itself"
    if suffixes & {".bin", ".pt", ".pth"}:
        return "has only pickled weights (.bin, .pt); convert them to safetensors with transformers' save_pretrained"
    return "has no .safetensors weights; give the folder or Hub name of a Hugging Face model"
