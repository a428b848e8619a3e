"""Lists what the Hub's cache, Ollama's store and LM Studio's hold. It only reads, and only the folders' listings."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants

from sooner.errors import ModelError
from sooner.finding import gguf_names, hub, hub_gguf, lm_studio, ollama

HUB, OLLAMA, LM_STUDIO = "Hub", "Ollama", "LM Studio"
_WEIGHT_SUFFIXES = (".safetensors", ".bin")


class Stored(NamedTuple):
    name: str
    """What `find_model` takes for it."""
    store: str
    path: Path
    bytes: int = 0
    fault: str | None = None
    """Why it cannot even be opened."""


def stored_models() -> list[Stored]:
    cache = Path(constants.HF_HUB_CACHE)
    found = [*_guarded(str(cache), HUB, cache, partial(_in_hub, cache))]
    for store in ollama.stores():
        found += _guarded(str(store), OLLAMA, store, partial(_in_ollama, store))
    found += _guarded(str(studio := lm_studio.store()), LM_STUDIO, studio, _in_lm_studio)
    return list({(one.store, one.name): one for one in reversed(found)}.values())[::-1]  # The first of a name counts.


def _guarded(name: str, store: str, folder: Path, read: Callable[[], Iterator[Stored]]) -> Iterator[Stored]:
    """A folder that cannot be read is shown, so that it is not taken for an empty one."""
    try:
        os.listdir(folder)
        yield from read()
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        yield Stored(name, store, folder, fault=f"cannot be read ({error.strerror})")


def _in_hub(cache: Path) -> Iterator[Stored]:
    for repository in sorted(cache.glob("models--*")):
        repo = str(hub.repo_of(repository / "snapshots" / "any"))
        yield from _guarded(repo, HUB, repository, partial(_in_repository, repo, repository))


def _in_repository(repo: str, repository: Path) -> Iterator[Stored]:
    branches = hub.branches(repository)
    main = branches.get(constants.DEFAULT_REVISION)
    revisions = {commit: branch for branch, commit in branches.items()} | {main: constants.DEFAULT_REVISION}
    current = hub_gguf.snapshots(repository, None)
    seen: set[str] = set()
    for folder in dict.fromkeys([*current, *(repository / "snapshots" / commit for commit in branches.values())]):
        revision = revisions.get(folder.name, folder.name)
        files = gguf_names.files_in(folder)
        tags = hub_gguf.tags(repo, folder) if files else {}  # It imports the Hub's client, which is slow.
        for file in gguf_names.models(files):
            name = f"{repo}:{tags[file]}"
            is_shadowed = bool(lm_studio.find(repo, tags[file]) or ollama.find(name))
            if folder not in current or name not in seen:
                yield _gguf(f"{name}@{revision}" if is_shadowed or folder not in current else name, HUB, folder / file)
            seen.add(name)
        size = _weight_bytes(folder)
        is_superseded = main and folder.name not in revisions
        if _is_described(folder) and (size or not files) and not is_superseded:
            yield Stored(repo if folder.name == main else f"{repo}@{revision}", HUB, folder, size)


def _in_ollama(store: Path) -> Iterator[Stored]:
    os.listdir(store / "manifests")
    for manifest in ollama.manifests(store):
        try:
            yield _gguf(manifest.name, OLLAMA, manifest.weights())
        except ModelError as error:
            yield Stored(manifest.name, OLLAMA, manifest.path, fault=str(error))


def _in_lm_studio() -> Iterator[Stored]:
    for repo, folder in lm_studio.repositories().items():
        yield from _guarded(repo, LM_STUDIO, folder, partial(_in_downloaded_folder, repo, folder))


def _in_downloaded_folder(repo: str, folder: Path) -> Iterator[Stored]:
    for file, tag in gguf_names.tags(gguf_names.files_in(folder)).items():
        has_name = hub.is_name(repo) and not {":", "@"} & set(tag) and not ollama.find(f"{repo}:{tag}")
        yield _gguf(f"{repo}:{tag}" if has_name else str(folder / file), LM_STUDIO, folder / file)
    if _is_described(folder) and (size := _weight_bytes(folder)):
        yield Stored(str(folder), LM_STUDIO, folder, size)


def _gguf(name: str, store: str, path: Path) -> Stored:
    files = [path.with_name(part) for part in gguf_names.parts(path.name)]
    lacking = next((f"lacks {file.name}" for file in files if not os.path.isfile(file)), None)
    return Stored(name, store, path, sum(map(_size, files)), lacking)


def _is_described(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in ("config.json", hub.ADAPTER_CONFIG))


def _weight_bytes(folder: Path) -> int:
    """Where they are stored in two formats, of the one that is used."""
    sizes = (sum(map(_size, folder.glob(f"*{suffix}"))) for suffix in _WEIGHT_SUFFIXES)
    return next(filter(None, sizes), 0)


def _size(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0
