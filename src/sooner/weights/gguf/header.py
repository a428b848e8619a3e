"""What a GGUF file says about itself. The `gguf` package's reader takes most of a minute over a large vocabulary."""

import math
import mmap
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from sooner.errors import ModelError
from sooner.finding.gguf_names import MAGIC
from sooner.system.imports import require
from sooner.weights.gguf.values import Cursor, DamageError, Metadata

_OLDER_FORMATS = (b"lmgg", b"fmgg", b"tjgg", b"algg")
_VERSIONS = (2, 3)
_MOST_ENTRIES, _MOST_DIMENSIONS, _MOST_SPLITS = 1 << 17, 4, 99_999
_FIRST_FORKED_TYPE = 97
"""ik_llama.cpp numbers its own types from here."""
_SPLIT = re.compile(r"(.*)-\d{5}-of-\d{5}\.gguf")
_TOKENS, _TOKENS_WITHIN = b"tokenizer.ggml.tokens\x09\0\0\0\x08\0\0\0", 32 << 20
"""The key, and its type: an array of strings. Ollama puts the merges before it."""


class TensorInfo(NamedTuple):
    type: str
    """Such as "Q4_K". One that the `gguf` package does not know is described by its number."""
    shape: tuple[int, ...]
    """In PyTorch's order, so that a row is the last dimension."""
    file: Path
    offset: int
    """From the start of the file."""
    bytes: int
    """0 if the type is not known."""


@dataclass(frozen=True, eq=False)
class Header:
    files: tuple[Path, ...]
    metadata: Metadata
    tensors: Mapping[str, TensorInfo]


def read_header(path: Path) -> Header:
    """Of a whole model, whose other files are found if it is split. Checks that every tensor lies within its file."""
    require("gguf", f"reading {path}", ModelError)
    first = _read_file(path, remembers=True)
    count, number = first.metadata.get("split.count", 0), first.metadata.get("split.no", 0)
    if type(count) is not int or type(number) is not int or not 0 <= number < max(count, 1) <= _MOST_SPLITS:
        raise _damaged(path, f"is damaged (it claims to be part {number!r:.20} of {count!r:.20})")
    if count <= 1:
        return first
    if not (named := _SPLIT.fullmatch(path.name)):
        raise ModelError(f"{path} is one of {count} parts; name them all like NAME-00001-of-{count:05}.gguf")
    files = tuple(path.with_name(f"{named[1]}-{at + 1:05}-of-{count:05}.gguf") for at in range(count))
    if number:
        raise ModelError(f"{path} is part {number + 1} of {count}; give the first, {files[0].name}")
    tensors = dict(first.tensors)
    for number, file in enumerate(files[1:], 1):
        if not file.exists():
            raise ModelError(f"{file.parent} lacks {file.name}, a part of the model; copy or download it again")
        part = _read_file(file)
        if part.metadata.get("split.no") != number or not tensors.keys().isdisjoint(part.tensors):
            raise _damaged(file, f"is not part {number + 1} of {path.name}")
        tensors |= part.tensors
    if (claimed := first.metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise ModelError(f"the parts of {path} hold {len(tensors)} tensors, not {claimed!r:.20}; download them again")
    return Header((path, *files[1:]), first.metadata, tensors)


def count_tokens(path: Path) -> int:
    """The length of its vocabulary, or 0. Far quicker than reading the header, which walks through every token."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        start = content.find(_TOKENS, 0, _TOKENS_WITHIN)
        return 0 if start < 0 else int.from_bytes(content[start + len(_TOKENS) : start + len(_TOKENS) + 8], "little")


def _read_file(path: Path, *, remembers: bool = False) -> Header:
    try:
        status = path.stat()
        read = _parse if remembers else _parse.__wrapped__
        return read(path, status.st_size, (status.st_ino, status.st_mtime_ns, status.st_ctime_ns))
    except DamageError as error:
        raise _damaged(path, str(error)) from None
    except OSError as error:
        raise ModelError(f"cannot read {path} ({error.strerror}); check the file and its permissions") from None


@lru_cache(maxsize=4)
def _parse(path: Path, size: int, stamp: tuple[int, ...]) -> Header:
    """`stamp` tells a file from the one that it has replaced."""
    with path.open("rb") as file:
        _check_start(path, file.read(24))
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            cursor = Cursor(content)
            cursor.take(8)
            tensor_count, key_count = cursor.number("Q"), cursor.number("Q")
            if max(tensor_count, key_count) > _MOST_ENTRIES:
                raise DamageError(f"is damaged (it claims {tensor_count:,} tensors and {key_count:,} settings)")
            metadata = Metadata({cursor.string(): cursor.value() for _ in range(key_count)})
            tensors = dict(_read_tensor(cursor, path) for _ in range(tensor_count))
    if len(metadata) < key_count or len(tensors) < tensor_count:
        raise DamageError("is damaged (a name occurs twice)")
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise DamageError(f"is damaged (its alignment is {alignment!r:.20})")
    start = cursor.position + -cursor.position % alignment
    spans = sorted((one.offset, one.offset + one.bytes) for one in tensors.values())
    if any(begin % alignment for begin, _ in spans) or any(end > begin for (_, end), (begin, _) in pairwise(spans)):
        raise DamageError("is damaged (its tensors overlap, or are out of line)")
    if spans and (needed := start + spans[-1][1]) > size:
        raise DamageError(f"is truncated (it has {size:,} of {needed:,} bytes)")
    return Header((path,), metadata, {name: one._replace(offset=start + one.offset) for name, one in tensors.items()})


def _check_start(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is only a Git LFS pointer; run `git lfs pull` in {path.parent}")
    if start[:4] in _OLDER_FORMATS:
        raise ModelError(f"{path} is in a GGML format from before GGUF; download the model as GGUF")
    if not MAGIC.startswith(start[:4]):
        raise ModelError(f"{path} is no GGUF file; give one, or the folder of a model's .safetensors weights")
    if len(start) < 24:
        raise DamageError("is truncated")
    if int.from_bytes(start[4:8], "big") in _VERSIONS:
        raise ModelError(f"{path} is a big-endian GGUF file; download a little-endian one")
    if (version := int.from_bytes(start[4:8], "little")) not in _VERSIONS:
        raise ModelError(f"{path} has version {version} of GGUF; use a file of version 2 or 3")


def _read_tensor(cursor: Cursor, path: Path) -> tuple[str, TensorInfo]:
    from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

    name, dimensions = cursor.string(), cursor.number("I")
    if not 0 <= dimensions <= _MOST_DIMENSIONS:
        raise DamageError(f"is damaged (the tensor {name!r:.80} claims {dimensions:,} dimensions)")
    shape = tuple(reversed([cursor.number("Q") for _ in range(dimensions)])) or (1,)
    number, offset = cursor.number("I"), cursor.number("Q")
    if number not in GGML_QUANT_SIZES:
        kind = f"type {number}" + " (ik_llama.cpp's own)" * (number >= _FIRST_FORKED_TYPE)
        return name, TensorInfo(kind, shape, path, offset, 0)
    kind, (weights, size) = GGMLQuantizationType(number).name, GGML_QUANT_SIZES[number]
    if shape[-1] % weights:
        raise DamageError(f"is damaged (the rows of {name!r:.80} are not whole blocks of {kind})")
    return name, TensorInfo(kind, shape, path, offset, math.prod(shape) // weights * size)


def _damaged(path: Path, fault: str) -> ModelError:
    # Deleting a link in the Hub's cache would leave the damaged file, to be linked again.
    return ModelError(f"{path} {fault}; delete {path.resolve() if path.is_symlink() else 'it'} and download it again")
