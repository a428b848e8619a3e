"""From a model's name to its folder or its GGUF file, and back."""

import difflib
import glob
import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants

from sooner.errors import ModelError
from sooner.finding import gguf_files, gguf_names, hub, hub_gguf, ollama
from sooner.finding.folder import (
    PICKLED_FILE,
    SHARD_INDEX,
    SINGLE_FILE,
    choose_weights,
    explain_format,
    has_weights,
    weight_files,
)


class _Needs(NamedTuple):
    weights: bool
    pickled: bool = False
    progress: bool = True
    only_tokenizer: bool = False


def find_model(
    name: str | os.PathLike[str],
    *,
    weights: bool = True,
    pickled: bool = False,
    progress: bool = True,
    found: Path | None = None,
) -> Path:
    """A model's folder or GGUF file, by its path or its name in a store. What the Hub's cache lacks is downloaded.

    `weights=False` needs only the configuration and tokenizer, so a model can be checked before it is fetched.
    `pickled` accepts pytorch_model.bin where there are no safetensors, as many drafters are published so.
    `found` is the result of an earlier call. Its commit is kept, so that weights match the configuration that was read.
    """
    return found if found and found.is_file() else _find(name, found, _Needs(weights, pickled, progress))


def find_tokenizer(name: str | os.PathLike[str], *, progress: bool = True) -> Path:
    """As `find_model`, but a tokenizer.json serves even where the weights beside it are GGUF."""
    return _find(name, None, _Needs(weights=False, progress=progress, only_tokenizer=True))


def _find(name: str | os.PathLike[str], found: Path | None, needs: _Needs) -> Path:
    text = os.fspath(name)
    path = Path(os.path.expanduser(text))
    if text and os.path.isdir(path):
        if _is_gguf_only([*(file.name for file in path.glob("*")), *gguf_names.files_in(path)], needs):
            return gguf_files.in_folder(path, None)
        if needs.weights:
            weight_files(path, pickled=needs.pickled)
        return path
    if os.path.isfile(path):
        return gguf_files.from_file(path)
    if isinstance(name, str) and (file := gguf_files.find_tagged(name, needs.progress)):
        return file
    if not isinstance(name, str) or not hub.is_name(text.partition("@")[0]) or gguf_files.is_mistyped_path(text):
        if isinstance(name, str) and (manifest := ollama.find(name)):
            return manifest.weights()
        kind = "file" if gguf_names.is_gguf(text) else "folder"
        raise ModelError(f"there is no {kind} {text!r}; {_nearest(path) or 'check the path'}")
    # The Hub comes first, so that pulling a namesake into another store does not change what a name means.
    try:
        return _find_on_hub(text, found, needs)
    except ModelError as error:
        if not found and (file := gguf_files.find_stored(text)):
            return file
        raise ModelError(f"{error}{gguf_files.suggest_stored(text)}") from error
    except OSError as error:
        raise ModelError(f"cannot read {error.filename} ({error.strerror}); check its permissions") from None


def _is_gguf_only(names: Collection[str], needs: _Needs) -> bool:
    others = {SINGLE_FILE, SHARD_INDEX, PICKLED_FILE, hub.ADAPTER_CONFIG, *["tokenizer.json"] * needs.only_tokenizer}
    return others.isdisjoint(names) and bool(gguf_names.models(names))


def _find_on_hub(name: str, found: Path | None, needs: _Needs) -> Path:
    weights, pickled, progress, _ = needs
    repo, _, revision = name.partition("@")
    revision = revision or constants.DEFAULT_REVISION
    wanted = found.name if found else revision
    old, folder = hub.snapshot(repo, revision), hub.snapshot(repo, wanted)
    can_start_offline = old and has_weights(old)
    has_gguf = (
        not can_start_offline
        and not needs.only_tokenizer
        and hub_gguf.cached(repo, None, name.partition("@")[2] or None)
    )
    if folder and weights and not has_weights(folder, pickled):
        folder = None
    lacking = hub.lacking(repo, folder) if folder else []
    if not weights and constants.is_offline_mode() and lacking == [hub.GENERATION_CONFIG]:
        lacking = []  # AutoTokenizer caches the rest without it, and a tokenizer needs none.
    cached = None if lacking or has_gguf else folder
    try:
        if not (cached and cached.name == wanted):  # A commit never changes.
            commit = hub.Commit(repo, wanted, is_cached=bool(cached or has_gguf))
            if _is_gguf_only(commit.names, needs):
                cached, lacking = None, []  # Its config.json, if it has one, is of no use.
                return gguf_files.find_untagged(name, commit, progress)
            if not commit.small_files:
                raise ModelError(f"{repo} {explain_format(commit.names)}")
            folder = commit.fetch_small_files()
            if weights:
                commit.fetch_weights(choose_weights(repo, commit.names, commit.fetch, pickled), progress)
    except Exception as error:  # The Hub's client lets through whatever its transports raise.
        if cached:
            return cached
        nearest = _nearest(Path(name))
        cause = str(error) if isinstance(error, ModelError) else hub.explain_failure(name, error, nearest)
        if lacking:
            cause = f"{cause}; to run without {lacking[0]}, which is not cached, give the folder {folder}"
        elif can_start_offline:
            cause = f"{cause}; to run the version that is cached, set HF_HUB_OFFLINE=1"
        raise ModelError(cause) from error
    assert folder
    # The branch stays where it is while only its old commit has weights.
    if folder != old and folder.name != revision and (has_weights(folder) or not can_start_offline):
        hub.point_branch(revision, folder)
    return folder


def model_name(path: Path) -> str:
    """What the user calls this model: its name if it lies in a store, otherwise the path."""
    return (gguf_files.name_in_store(path) if os.path.isfile(path) else hub.repo_of(path)) or str(path)


def _nearest(path: Path) -> str | None:
    siblings = [
        one
        for one in glob.glob("*", root_dir=path.parent)
        if os.path.isdir(path.parent / one) or gguf_names.is_gguf(one)
    ]
    nearest = difflib.get_close_matches(path.name, siblings, n=1, cutoff=0.75)
    return f"did you mean {str(path.parent / nearest[0])!r}?" if nearest else None
