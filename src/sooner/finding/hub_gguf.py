"""GGUF files on the Hub and in its cache. A repository holds many, and only the chosen one is fetched."""

from contextlib import suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub import errors as hub_errors

from sooner.errors import ModelError
from sooner.finding import gguf_names, hub


def find(repo: str, tag: str | None, revision: str | None, progress: bool) -> Path:
    name = repo + f":{tag}" * bool(tag) + f"@{revision}" * bool(revision)
    known = cached(repo, tag, revision)
    if known and hub.is_commit(revision):  # A commit never changes.
        return known
    try:
        commit = hub.Commit(repo, revision or constants.DEFAULT_REVISION, is_cached=bool(known))
    except Exception as error:  # The Hub's client lets through whatever its transports raise.
        if known:
            return known
        raise ModelError(_explain(name, repo, error)) from error
    try:
        return fetch(commit, tag, revision, progress)
    except ModelError:
        if known and len(gguf_names.matching(commit.names, tag)) != 1:
            return known  # It has been withdrawn, or has got a namesake.
        raise
    except Exception as error:
        remedy = "; to run the version that is cached, set HF_HUB_OFFLINE=1" * bool(known)
        raise ModelError(_explain(name, repo, error) + remedy) from error


def fetch(commit: hub.Commit, tag: str | None, revision: str | None, progress: bool) -> Path:
    file = gguf_names.choose(commit.repo, commit.names, tag)
    if absent := [part for part in gguf_names.parts(file) if part not in commit.names]:
        raise ModelError(f"{commit.repo} lacks {absent[0]}; choose another quantisation, or try again later")
    commit.fetch_weights(gguf_names.parts(file), progress)
    path, branch = commit.fetch(file), revision or constants.DEFAULT_REVISION
    if not _listing(commit.repo, folder := path.parents[file.count("/")]):
        commit.cache_listing([file])
    # A branch that leads to safetensors stays where it is, since they could not be found without it.
    old = hub.snapshot(commit.repo, branch)
    if branch != folder.name and not (old and any(old.glob("*.safetensors"))):
        hub.point_branch(branch, folder)
    return path


def cached(repo: str, tag: str | None, revision: str | None) -> Path | None:
    """The newest whole copy."""
    for folder in snapshots(hub.repo_folder(repo), revision):
        listing = _listing(repo, folder)
        # That a file is the only one in the cache does not make it the repository's default.
        wanted = tag if listing else tag or gguf_names.DEFAULT_TAG
        found = gguf_names.matching(listing or gguf_names.files_in(folder), wanted)
        if len(found) == 1 and all((folder / part).is_file() for part in gguf_names.parts(found[0])):
            return folder / found[0]
    return None


def snapshots(repository: Path, revision: str | None) -> list[Path]:
    """Without a revision also earlier commits, as each holds only the quantisations that were fetched in its time."""
    branches = hub.branches(repository)
    commit = branches.get(revision or constants.DEFAULT_REVISION, revision)
    others = [] if revision else [one for one in repository.glob("snapshots/*") if one.name not in branches.values()]
    newest_first = sorted(others, key=lambda folder: folder.lstat().st_mtime, reverse=True)
    return ([repository / "snapshots" / commit] if commit else []) + newest_first


def tags(repo: str, folder: Path) -> dict[str, str]:
    """For each model of a snapshot, fetched or not."""
    return gguf_names.tags([*_listing(repo, folder), *gguf_names.files_in(folder)])


def _listing(repo: str, folder: Path) -> list[str]:
    with suppress(hub_errors.CachedRepoTreeNotFoundError, OSError, ValueError):
        return [file.path for file in huggingface_hub.get_cached_repo_tree(repo, revision=folder.name)]
    return []


def _explain(name: str, repo: str, error: Exception) -> str:
    if isinstance(error, hub_errors.HfHubHTTPError):  # It is the repository that is missing or gated.
        return hub.explain_failure(repo + "".join(name.partition("@")[1:]), error, None)
    folders = snapshots(hub.repo_folder(repo), None)
    known = {tags(repo, one)[file] for one in folders for file in gguf_names.models(gguf_names.files_in(one))}
    return hub.explain_failure(name, error, None) + f" (the cache has {', '.join(sorted(known))})" * bool(known)
