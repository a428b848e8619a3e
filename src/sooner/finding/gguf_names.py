"""What the names of GGUF files tell: which are models, which belong together, and how each is quantised."""

import glob
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

from sooner.errors import ModelError

MAGIC = b"GGUF"
"""The first bytes of a file, whatever its name."""
DEFAULT_TAG = "Q4_K_M"
_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_QUANTISATION = re.compile(
    r"(?<![a-z0-9])(?:ud-)?(?:[it]?q\d(?:_(?:\d|[a-z]{1,3}))*|bf16|fp?(?:16|32)|(?:mx|nv)fp4(?:_moe)?)(?![a-z0-9])",
    re.IGNORECASE,
)
_COMPANION = re.compile(r"mmproj|(?:^|/)(?:mtp|dflash|dspark|eagle3)[-/]|(?:^|/)\.", re.IGNORECASE)
"""Vision encoders, drafters and hidden files."""


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def first_part(name: str) -> str:
    return _PART.sub(r"-00001-of-\1", name)


def parts(name: str) -> list[str]:
    if not (split := _PART.search(name)):
        return [name]
    return [_PART.sub(rf"-{number:05}-of-\1", name) for number in range(1, int(split[1]) + 1)] or [name]


def files_in(folder: Path) -> list[str]:
    """Quantisations in several parts usually have a subfolder each."""
    found = (name for depth in ("", "*/") for name in glob.glob(f"{depth}*.[gG][gG][uU][fF]", root_dir=folder))
    return [
        name for name in found if os.path.isfile(folder / name)
    ]  # Unlike pathlib's, these pass over the unreadable.


def models(names: Iterable[str]) -> list[str]:
    """The first file of each. One that is there both whole and in parts counts once, whole."""
    files = (first_part(name) for name in names if is_gguf(name) and not _COMPANION.search(name))
    found = {name for name in files if "imatrix" not in name.lower() or quantisation(name)}
    return sorted(name for name in found if not (_PART.search(name) and _PART.sub("", name) in found))


def quantisation(name: str) -> str:
    found = _QUANTISATION.findall(name)
    return found[-1].upper() if found else ""


def tags(names: Iterable[str]) -> dict[str, str]:
    """For each model, what follows the colon to name it alone."""
    labels = {name: quantisation(name) for name in models(names)}
    counts = Counter(labels.values())
    return {name: label if label and counts[label] == 1 else _stem(name) for name, label in labels.items()}


def matching(names: Collection[str], tag: str | None) -> list[str]:
    """Without a tag, the only model or the usual quantisation."""
    files = models(names)
    if tag is None and len(files) == 1:
        return files
    wanted = _stem(tag or DEFAULT_TAG).upper()
    for label in (_stem, lambda name: _stem(PurePosixPath(name).name), quantisation):
        if found := [name for name in files if label(name).upper() == wanted]:
            return found
    return [name for name in files if quantisation(name) == f"UD-{wanted}"]


def choose(model: str, names: Collection[str], tag: str | None) -> str:
    found, known = matching(names, tag), tags(names)
    if len(found) == 1:
        return found[0]
    if not known:
        raise ModelError(f"{model} holds no GGUF model; drop ':{tag}', or name one that does")
    fault = f"has {'several' if found else 'no'} {tag or DEFAULT_TAG}"
    choices = ", ".join(known[name] for name in found or known)
    raise ModelError(f"{model} {fault}; write {model}:TAG with one of {choices}")


def are_one_model(names: Iterable[str]) -> bool:
    """Whether they differ only in their quantisation."""
    stems = (_QUANTISATION.sub("", _stem(PurePosixPath(name).name)) for name in models(names))
    return len({re.sub(r"[\W_]", "", stem).lower() for stem in stems}) == 1


def _stem(name: str) -> str:
    return _PART.sub("", name)[: -len(".gguf")] if is_gguf(name) else name
