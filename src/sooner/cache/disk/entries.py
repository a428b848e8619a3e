"""One page's file: its name, and a header that vouches for its bytes."""

import os
import re
import struct
import zlib
from collections.abc import Sequence
from typing import BinaryIO, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

FORMAT = 1
KEY_BYTES = 32
_MAGIC = b"SoonerKV"
_HEADER = struct.Struct(f"<8sII{KEY_BYTES}sQ8x")
"""The magic, the format, the CRC-32 of what follows the header, the key, and the length of what follows."""
_NAME = re.compile(rf"([0-9a-f]{{{2 * KEY_BYTES}}})-([0-9]+)\.kv")


class Entry(NamedTuple):
    key: bytes
    place: int
    """Of its page in the text. It is in the name, so that eviction need not open the file."""

    @property
    def name(self) -> str:
        return f"{self.key.hex()}-{self.place}.kv"

    @classmethod
    def named(cls, name: str) -> Self | None:
        found = _NAME.fullmatch(name)
        return cls(bytes.fromhex(found[1]), int(found[2])) if found else None

    def write(self, file: BinaryIO, content: Bytes) -> None:
        file.write(self._header([content]))
        file.write(content.data)

    def read(self, descriptor: int, parts: Sequence[Bytes]) -> bool:
        """Straight into `parts`. If it is not sound, they hold anything."""
        header = bytearray(_HEADER.size)
        size = os.readv(descriptor, [header, *(part.data for part in parts)])
        return size == file_bytes(sum(map(len, parts))) and header == self._header(parts)

    def _header(self, parts: Sequence[Bytes]) -> bytes:
        checksum = 0
        for part in parts:
            checksum = zlib.crc32(part.data, checksum)
        return _HEADER.pack(_MAGIC, FORMAT, checksum, self.key, sum(map(len, parts)))


def file_bytes(content_bytes: int) -> int:
    return _HEADER.size + content_bytes
