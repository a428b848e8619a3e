"""Marks a folder with what it was made from, so that a run never resumes from, or writes over, something else."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sooner.errors import FileError
from sooner.system.files import write_atomically


def has_content(folder: Path) -> bool:
    """Hidden files, such as a killed write leaves, do not count."""
    return folder.exists() and (not folder.is_dir() or any(not path.name.startswith(".") for path in folder.iterdir()))


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(f"cannot make the folder {folder} ({error.strerror}); choose another") from None


def claim_folder(marker: Path, kind: str, version: int, origin: Mapping[str, Any], flag: str) -> None:
    """`flag` is how the user chose it."""
    folder, wanted = marker.parent, json.loads(json.dumps({kind: version, **origin}))
    if not marker.exists():
        if has_content(folder):
            raise FileError(f"{folder} holds other files; choose an empty or new folder for {flag}")
        make_folder(folder)
        write_atomically(marker, json.dumps(wanted, indent=2).encode())
        return
    try:
        found = dict(json.loads(marker.read_bytes()))
    except (OSError, ValueError, TypeError):
        raise FileError(f"{marker} is damaged; delete {folder} to start afresh") from None
    if found.get(kind) != version:
        raise FileError(f"{folder} has format {found.get(kind)}, and this release reads {version}; upgrade Sooner")
    for name, value in wanted.items():
        if found.get(name, value if name == "weight format" else None) != value:  # Older markers lack that.
            was = "" if name in ("model", "data") else f" ({found.get(name)}, not {value})"
            raise FileError(f"{folder} was made with another {name}{was}; repeat that to resume, or give a new {flag}")
