"""From a model's name to a folder that holds its files."""

import difflib
import errno
import json
import os
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from sooner.errors import ModelError, one_line

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
PICKLED_FILE = "pytorch_model.bin"

_ADAPTER_CONFIG = "adapter_config.json"
_ESSENTIAL_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
_SMALL_FILES = (
    *_ESSENTIAL_FILES,
    "generation_config.json",
    _ADAPTER_CONFIG,
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)


class _NoProgress(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]


def find_model(
    name: str | os.PathLike[str], *, weights: bool = True, pickled: bool = False, progress: bool = True
) -> Path:
    """The folder of a local model, or of the Hub's `name` or `name@revision`, downloading what the cache lacks.

    `weights=False` needs only the configuration and tokenizer, so a model can be checked before it is fetched.
    `pickled` accepts pytorch_model.bin where there are no safetensors, as many drafters are published so.
    """
    text = os.fspath(name)
    folder = Path(os.path.expanduser(text))
    if text and os.path.isdir(folder):
        if weights:
            weight_files(folder, pickled=pickled)
        return folder
    if os.path.isfile(folder):
        raise ModelError(f"{text} is a file; give the folder that holds config.json and the .safetensors weights")
    repo, _, revision = text.partition("@")
    if not isinstance(name, str) or not _is_hub_name(repo):
        raise ModelError(f"there is no folder {text!r}; {_nearest_folder(folder) or 'check the path'}")
    try:
        return _cached(repo, revision or None, weights, pickled) or _download(
            repo, revision or None, weights, pickled, progress
        )
    except ModelError:
        raise
    except Exception as error:  # The Hub's client lets through whatever its transports raise.
        with suppress(OSError):
            if cached := _cached(repo, revision or None, weights, pickled, last_resort=True):
                return cached
        raise ModelError(_explain_failure(text, error)) from error


def model_name(folder: Path) -> str:
    """What the user calls this model: its Hub name if the folder is in the Hub's cache, otherwise the path."""
    repo = folder.parent.parent.name
    is_cached = folder.parent.name == "snapshots" and repo.startswith("models--")
    return repo.removeprefix("models--").replace("--", "/") if is_cached else str(folder)


def refuse_adapter(folder: Path) -> None:
    """transformers would apply an adapter, whether it lies beside the weights or only names them."""
    if not (folder / _ADAPTER_CONFIG).exists():
        return
    if (folder / "config.json").exists():
        remedy = "or, if the weights beside it are the ones to run, use a folder without it"
    else:
        base = read_json(folder / _ADAPTER_CONFIG).get("base_model_name_or_path")
        remedy = f"or run its base model{f' {base!r}' if base else ''} without it"
    raise ModelError(
        f"{model_name(folder)} holds a LoRA or other adapter ({_ADAPTER_CONFIG}), which is not supported; "
        f"merge it into the weights with PEFT's merge_and_unload, {remedy}"
    )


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
    return [folder / name for name in _choose_weights(str(folder), present, lambda name: folder / name, pickled)]


def _choose_weights(model: str, names: Collection[str], fetch: Callable[[str], Path], pickled: bool) -> list[str]:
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
    raise ModelError(f"{model} {_explain_format(names)}")


def _explain_format(names: Collection[str]) -> str:
    suffixes = {Path(name).suffix for name in names}
    if ".safetensors" in suffixes:
        return f"lacks {SINGLE_FILE}, its index or config.json; use a whole model as transformers saves it"
    if ".gguf" in suffixes:
        return "has only GGUF weights; use the safetensors model that they were made from"
    if suffixes & {".bin", ".pt", ".pth"}:
        return "has only pickled weights (.bin, .pt); convert them to safetensors with transformers' save_pretrained"
    return "has no .safetensors weights; give the folder or Hub name of a Hugging Face model"


def _is_hub_name(name: str) -> bool:
    try:
        validate_repo_id(name)
    except hub_errors.HFValidationError:
        return False
    return True


def _nearest_folder(path: Path) -> str | None:
    siblings = [sibling.name for sibling in path.parent.glob("*") if os.path.isdir(sibling)]
    nearest = difflib.get_close_matches(path.name, siblings, n=1, cutoff=0.75)
    return f"did you mean {str(path.parent / nearest[0])!r}?" if nearest else None


def _small_files(names: Collection[str]) -> list[str]:
    return [name for pattern in _SMALL_FILES for name in names if fnmatch(name, pattern)]


def _cached(repo: str, revision: str | None, weights: bool, pickled: bool, *, last_resort: bool = False) -> Path | None:
    """The cached snapshot, if it has every file that is needed."""
    config = hub.try_to_load_from_cache(repo, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    try:
        needed = _small_files([file.path for file in hub.get_cached_repo_tree(repo, revision=revision)])
    except hub_errors.CachedRepoTreeNotFoundError:  # Files that were fetched singly leave no listing.
        needed = list(_ESSENTIAL_FILES)
        if not last_resort and not any(folder.glob("*.safetensors")):
            needed.append("generation_config.json")  # AutoTokenizer caches the others without it.
    try:
        needed += [path.name for path in weight_files(folder, pickled=pickled)] if weights else []
    except ModelError:
        return None
    return folder if all((folder / name).exists() for name in needed) else None


def _download(repo: str, revision: str | None, weights: bool, pickled: bool, progress: bool) -> Path:
    # Asking for the listing fails at once without a network, where a download would retry for half a minute.
    listing = hub.HfApi().model_info(repo, revision=revision, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
    names = [file.rfilename for file in listing.siblings or []]
    small_files = _small_files(names)
    if not small_files:
        raise ModelError(f"{repo} {_explain_format(names)}")
    folder = _download_small(repo, revision, small_files)
    commit = folder.name

    def fetch(name: str, *, show: bool = False) -> Path:
        return Path(hub.hf_hub_download(repo, name, revision=commit, tqdm_class=None if show else _NoProgress))

    if weights:
        shards = _choose_weights(repo, names, fetch, pickled)
        plans = [hub.hf_hub_download(repo, shard, revision=commit, dry_run=True) for shard in shards]
        _check_space(repo, folder, sum(plan.file_size or 0 for plan in plans if plan.will_download))
        for shard in shards:
            fetch(shard, show=progress)
    return folder


def _download_small(repo: str, revision: str | None, names: list[str]) -> Path:
    with suppress(hub_errors.LocalEntryNotFoundError, hub_errors.HfHubHTTPError):  # A lasting fault recurs below.
        # A snapshot also caches the listing, which tells later runs whether anything is missing.
        folder = Path(hub.snapshot_download(repo, revision=revision, allow_patterns=names, tqdm_class=_NoProgress))
        if all((folder / name).exists() for name in names):  # On an error, it settles for what is cached.
            return folder
    # Some mirrors serve files, but no tree. Later runs then go by the essential files, so those come last.
    for name in reversed(names):
        path = Path(hub.hf_hub_download(repo, name, revision=revision, tqdm_class=_NoProgress))
    return path.parents[names[0].count("/")]


def _check_space(repo: str, folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise ModelError(
            f"{repo} needs {needed / 1e9:.1f} GB, but {constants.HF_HUB_CACHE} has {free / 1e9:.1f} GB free; "
            "make room, or set HF_HOME to a folder on a larger disk"
        )


def _explain_failure(name: str, error: BaseException) -> str:
    if isinstance(error, hub_errors.LocalEntryNotFoundError | hub_errors.DryRunError) and error.__cause__:
        error = error.__cause__
    repo, _, revision = name.partition("@")
    cache = constants.HF_HUB_CACHE
    nearest = _nearest_folder(Path(name))
    match error:
        case hub_errors.GatedRepoError():
            return f"{repo} is gated; accept its terms at {constants.ENDPOINT}/{repo}, then run `hf auth login`"
        case hub_errors.RepositoryNotFoundError():
            remedy = nearest or "check the spelling, or run `hf auth login` if it is private"
            return f"{repo!r} is neither a folder nor a model on the Hub; {remedy}"
        case hub_errors.RevisionNotFoundError():
            return f"{repo} has no revision {revision!r}; give a branch, tag or commit after the @"
        case hub_errors.OfflineModeIsEnabled():
            remedy = nearest or "unset HF_HUB_OFFLINE to download it"
            return f"{name!r} is not a folder or fully cached, and offline mode is on; {remedy}"
        case hub_errors.HfHubHTTPError():
            status = error.response.status_code
            remedy = "try again later" if status == 429 or status >= 500 else "check the name and your access to it"
            return f"the Hub answered HTTP {status} for {name!r}; {nearest or remedy}"
        case _ if os.strerror(errno.ENOSPC) in str(error) or os.strerror(errno.EDQUOT) in str(error):
            return f"the disk filled up while downloading {name}; make room in {cache}, or set HF_HOME to a larger disk"
        case OSError(errno=errno.EACCES | errno.EPERM | errno.EROFS):
            return f"cannot write {name} to {cache}; set HF_HOME to a folder that you can write to"
    remedy = nearest or "check the network connection, or give a local folder"
    return f"{name!r} is not a folder or fully cached, and cannot be downloaded ({one_line(error)}); {remedy}"
