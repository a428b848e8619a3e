"""LM Studio's store, read in place. It holds the Hub's repositories as folders, under the same names."""

import json
import os
from contextlib import suppress
from pathlib import Path

from sooner.finding import gguf_names


def store() -> Path:
    home = Path(os.path.expanduser("~"))
    own = home / ".cache/lm-studio" if os.path.isdir(home / ".cache/lm-studio") else home / ".lmstudio"
    with suppress(OSError, ValueError):
        own = Path((home / ".lmstudio-home-pointer").read_text(encoding="utf-8-sig").strip().strip('"') or own)
    with suppress(OSError, ValueError, RecursionError, KeyError, TypeError):
        if (chosen := Path(json.loads((own / "settings.json").read_bytes())["downloadsFolder"])).is_absolute():
            return chosen
    return own / "models"


def repositories() -> dict[str, Path]:
    with suppress(OSError):
        found = sorted(store().glob("[!.]*/[!.]*"))
        return {f"{path.parent.name}/{path.name}": path for path in found if os.path.isdir(path)}
    return {}


def find(repo: str, tag: str | None) -> Path | None:
    """Only a whole model counts."""
    for name, folder in repositories().items():
        with suppress(OSError):
            files = gguf_names.files_in(folder) if name.lower() == repo.lower() else []
            found = gguf_names.matching(files, tag or gguf_names.DEFAULT_TAG)
            if len(found) == 1 and set(gguf_names.parts(found[0])) <= set(files):
                return folder / found[0]
    return None


def other_tags(repo: str) -> list[str]:
    folders = {name: folder for name, folder in repositories().items() if name.lower() == repo.lower()}
    return [
        f"{name}:{tag}" for name, one in folders.items() for tag in gguf_names.tags(gguf_names.files_in(one)).values()
    ]


def name_of_file(path: Path) -> str | None:
    root = store()
    if root not in path.parents[2:4]:
        return None
    publisher, model, *rest = path.relative_to(root).parts
    tag = gguf_names.tags(gguf_names.files_in(root / publisher / model)).get("/".join(rest))
    return tag and f"{publisher}/{model}:{tag}"
