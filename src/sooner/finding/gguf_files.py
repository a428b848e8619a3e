"""From a path or a name to a GGUF file, wherever it is stored, and back."""

import os
import re
from contextlib import suppress
from pathlib import Path

from sooner.errors import ModelError
from sooner.finding import gguf_names, hub, hub_gguf, lm_studio, ollama
from sooner.finding.gguf_names import MAGIC

_HUB_HOST = re.compile(r"^(?:hf|huggingface)\.co/(?=.*/)", re.IGNORECASE)
_HUB_NAME = re.compile(r"(?P<repo>[^:@]+)(?:@(?P<early>[^:]*))?(?::(?P<tag>[^:@]*))?(?:@(?P<late>[^:]*))?")


def from_file(path: Path) -> Path:
    """The first part, whichever was named."""
    if not gguf_names.is_gguf(path.name):
        with suppress(OSError), path.open("rb") as file:  # Whoever reads it says why it cannot be read.
            if file.read(len(MAGIC)) != MAGIC:
                raise ModelError(f"{path} is a file, but not GGUF; give the folder of the model's .safetensors weights")
    first = path.with_name(gguf_names.first_part(path.name))
    if not first.is_file():
        raise ModelError(f"{path.parent} lacks {first.name}, a part of the model; copy or download it again")
    return first


def in_folder(folder: Path, tag: str | None) -> Path:
    names = gguf_names.files_in(folder)
    if tag is None and not gguf_names.are_one_model(names):
        raise ModelError(f"{folder} holds several models; give one of {', '.join(gguf_names.models(names))} in it")
    return from_file(folder / gguf_names.choose(str(folder), names, tag))


def find_tagged(name: str, progress: bool) -> Path | None:
    """For `NAME:TAG` and `hf.co/NAME`. None for a name of another form."""
    local = _HUB_HOST.sub("", name)
    if local == name and ":" not in name:
        return None
    if manifest := ollama.find(name):
        return manifest.weights()
    folder, _, tag = os.path.expanduser(name).rpartition(":")
    if os.path.isdir(folder) and ("/" in folder or gguf_names.files_in(Path(folder))):
        return in_folder(Path(folder), tag or None)
    if not (parsed := _HUB_NAME.fullmatch(local)):
        return None
    if "/" in parsed["repo"] and hub.is_name(parsed["repo"]):
        repo, wanted, revision = _split(local)
        return (not revision and lm_studio.find(repo, wanted)) or hub_gguf.find(repo, wanted, revision, progress)
    if ollama.is_name(name):
        raise ModelError(ollama.explain_absence(name))
    return None


def find_untagged(name: str, commit: hub.Commit, progress: bool) -> Path:
    """For a repository that has turned out to hold only GGUF."""
    repo, tag, revision = _split(name)
    chosen = Path(gguf_names.choose(repo, commit.names, tag)).name
    return (not revision and lm_studio.find(repo, chosen)) or hub_gguf.fetch(commit, tag, revision, progress)


def find_stored(name: str) -> Path | None:
    """For a name without a tag, which the Hub has not served."""
    repo, tag, revision = _split(name)
    if revision:
        return hub_gguf.cached(repo, tag, revision)
    if any(hub.repo_folder(repo).glob("snapshots/*/*.safetensors")):
        return None  # The name has meant those, and their fault is to be reported.
    file = lm_studio.find(repo, tag) or hub_gguf.cached(repo, tag, None)
    return manifest.weights() if not file and (manifest := ollama.find(name)) else file


def suggest_stored(name: str) -> str:
    """For the end of an error."""
    others = [*ollama.other_tags(name), *lm_studio.other_tags(name)]
    return f"; or use {' or '.join(others)}" if others else ""


def is_mistyped_path(name: str) -> bool:
    """Some repositories are named like files, but no owner is a folder here."""
    return gguf_names.is_gguf(name) and os.path.isdir(Path(name).parent)


def name_in_store(path: Path) -> str | None:
    for folder in path.parents[:2]:
        if repo := hub.repo_of(folder):
            tag = hub_gguf.tags(repo, folder).get(path.relative_to(folder).as_posix())
            return tag and f"{repo}:{tag}"
    return ollama.name_of_blob(path) or lm_studio.name_of_file(path)


def _split(name: str) -> tuple[str, str | None, str | None]:
    """The repository, the tag and the revision. Ollama calls the default tag `latest`."""
    parsed = _HUB_NAME.fullmatch(name)
    if not parsed:
        raise ModelError(f"{name!r} is no model's name; write owner/model, with :TAG or @REVISION if need be")
    tag = None if parsed["tag"] in ("", "latest") else parsed["tag"]
    return parsed["repo"], tag, parsed["early"] or parsed["late"] or None
