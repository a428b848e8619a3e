"""Replaces files so that a kill or a full disk leaves the previous one whole."""

import errno
import glob
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from sooner.errors import FileError

_ABANDONED_SECONDS = 600


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    _remove_abandoned(path)
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        remedy = "free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "check its folder"
        raise FileError(f"cannot save {path} ({error.strerror}), so it is as it was; {remedy}") from None
    finally:
        if os.path.exists(temporary):
            temporary.unlink()


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    with replacing(path, mode) as file:
        file.write(content)


def _remove_abandoned(path: Path) -> None:
    """What writers that were killed have left. A recent one may belong to a writer that is still at work."""
    with suppress(OSError):
        for leftover in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}"):
            if time.time() - leftover.stat().st_mtime > _ABANDONED_SECONDS:
                leftover.unlink()
