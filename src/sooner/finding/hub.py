"""The Hugging Face Hub and its cache."""

import errno
import os
import re
import shutil
from collections.abc import Collection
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
from sooner.system.files import write_atomically

ADAPTER_CONFIG = "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"
_ESSENTIAL_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", GENERATION_CONFIG)
_SMALL_FILES = (
    *_ESSENTIAL_FILES,
    ADAPTER_CONFIG,
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
_REVALIDATION_SECONDS = 3
"""How long the Hub may take to name its latest commit, where the cache could serve instead."""


class _NoProgress(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]


class Commit:
    """What a revision names on the Hub now.

    Files are asked for by commit, since the Hub's client would point a branch at one that is only half fetched.
    """

    def __init__(self, repo: str, revision: str, *, is_cached: bool) -> None:
        # Asking for the listing fails at once without a network, where a download would retry for half a minute.
        timeout = _REVALIDATION_SECONDS if is_cached else constants.HF_HUB_DOWNLOAD_TIMEOUT
        listing = hub.HfApi().model_info(repo, revision=revision, timeout=timeout)
        self.repo, self._hash = repo, str(listing.sha)
        self.names = [file.rfilename for file in listing.siblings or []]
        self.small_files = _small_files(self.names)

    def fetch(self, name: str, *, progress: bool = False) -> Path:
        bar = None if progress else _NoProgress
        return Path(hub.hf_hub_download(self.repo, name, revision=self._hash, tqdm_class=bar))

    def fetch_small_files(self) -> Path:
        """Returns their folder."""
        repo, names = self.repo, self.small_files
        if not (folder := snapshot(repo, self._hash)) or lacking(repo, folder):
            self.cache_listing(names)
        # Some mirrors serve files, but no tree. Later runs then go by the essential files, so those come last.
        for name in reversed(names):
            path = self.fetch(name)
        folder = path.parents[names[0].count("/")]
        for name in lacking(repo, folder):
            with suppress(hub_errors.HfHubHTTPError, hub_errors.EntryNotFoundError):
                self.fetch(name)  # The cache notes that there is no such file.
        return folder

    def cache_listing(self, names: list[str]) -> None:
        """It tells later runs whether anything is missing, and comes with a snapshot of these files."""
        with suppress(hub_errors.LocalEntryNotFoundError, hub_errors.HfHubHTTPError):  # A lasting fault recurs.
            hub.snapshot_download(self.repo, revision=self._hash, allow_patterns=names, tqdm_class=_NoProgress)

    def fetch_weights(self, shards: Collection[str], progress: bool) -> None:
        plans = [hub.hf_hub_download(self.repo, shard, revision=self._hash, dry_run=True) for shard in shards]
        needed = sum(plan.file_size or 0 for plan in plans if plan.will_download)
        os.makedirs(constants.HF_HUB_CACHE, exist_ok=True)
        if needed > (free := shutil.disk_usage(constants.HF_HUB_CACHE).free):
            raise ModelError(
                f"{self.repo} needs {needed / 1e9:.1f} GB, but {constants.HF_HUB_CACHE} has {free / 1e9:.1f} GB free; "
                "make room, or set HF_HOME to a folder on a larger disk"
            )
        for shard in shards:
            self.fetch(shard, progress=progress)


def is_name(name: str) -> bool:
    try:
        validate_repo_id(name)
    except hub_errors.HFValidationError:
        return False
    return True


def is_commit(revision: str | None) -> bool:
    return bool(re.fullmatch("[0-9a-f]{40}", revision or ""))


def repo_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")


def repo_of(snapshot: Path) -> str | None:
    """None for a folder outside the cache."""
    repo = snapshot.parent.parent.name
    is_cached = snapshot.parent.name == "snapshots" and repo.startswith("models--")
    return repo.removeprefix("models--").replace("--", "/") if is_cached else None


def branches(repository: Path) -> dict[str, str]:
    """The commit of each branch and tag in the cache."""
    commits = {}
    for ref in repository.glob("refs/**/*"):
        with suppress(OSError, ValueError):
            if ref.is_file() and is_commit(commit := ref.read_text().strip()):
                commits[ref.relative_to(repository / "refs").as_posix()] = commit
    return commits


def snapshot(repo: str, revision: str) -> Path | None:
    configs = (hub.try_to_load_from_cache(repo, name, revision=revision) for name in ("config.json", ADAPTER_CONFIG))
    return next((Path(config).parent for config in configs if isinstance(config, str)), None)


def lacking(repo: str, folder: Path) -> list[str]:
    """The small files that a snapshot lacks, unless the cache knows that its commit has none."""
    try:
        needed = _small_files([file.path for file in hub.get_cached_repo_tree(repo, revision=folder.name)])
    except hub_errors.CachedRepoTreeNotFoundError:  # Files that were fetched singly leave no listing.
        needed = list(_ESSENTIAL_FILES)
    return [name for name in needed if hub.try_to_load_from_cache(repo, name, revision=folder.name) is None]


def point_branch(branch: str, folder: Path) -> None:
    """Makes this snapshot the one that the branch names when offline."""
    ref = folder.parent.parent / "refs" / branch
    with suppress(OSError):  # A shared cache may be read-only.
        ref.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(ref, folder.name.encode())


def explain_failure(name: str, error: BaseException, nearest: str | None) -> str:
    """`nearest` suggests a local folder that may have been meant."""
    if isinstance(error, hub_errors.LocalEntryNotFoundError | hub_errors.DryRunError) and error.__cause__:
        error = error.__cause__
    repo, _, revision = name.partition("@")
    cache = constants.HF_HUB_CACHE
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


def _small_files(names: Collection[str]) -> list[str]:
    return [name for pattern in _SMALL_FILES for name in names if fnmatch(name, pattern)]
