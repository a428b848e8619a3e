"""The numbers, strings and arrays of a GGUF header. Every length is held against what is left of the file."""

import hashlib
import mmap
import struct
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_MOST_HEADER_BYTES = 256 << 20
"""Ten times what the largest vocabularies take."""
_MOST_STRINGS = 4 << 20
_WALKED: dict[int, tuple[int, bytes]] = {}
"""By count, the size and digest of the last array of strings. A family's files share their vocabulary."""


class DamageError(Exception):
    """Says what is wrong, in words that follow the file's name."""


class Metadata(Mapping[str, Any]):
    """Arrays become lists when they are first asked for, since most readers need no vocabulary."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        if callable(value := self._values[key]):
            value = self._values[key] = value()
        return value

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def count(self, key: str) -> int | None:
        """The length of an array, without decoding it. None if there is no such array."""
        value = self._values.get(key)
        return value.keywords["count"] if isinstance(value, partial) else len(value) if type(value) is list else None

    def digest(self, key: str) -> bytes:
        """Equal digests mean equal values. An array is not decoded for it."""
        value = self._values.get(key)
        return _digest(value.args[0] if isinstance(value, partial) else ascii(value).encode())


class Cursor:
    def __init__(self, content: mmap.mmap) -> None:
        self._content, self.position = content, 0

    def take(self, size: int) -> bytes:
        self.expect(size)
        self.position += size
        return self._content[self.position - size : self.position]

    def expect(self, size: int) -> None:
        if self.position + size > min(len(self._content), _MOST_HEADER_BYTES):
            raise DamageError("is truncated or damaged (its header claims more than it holds)")

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def value(self) -> Any:
        """For an array, a function that decodes it."""
        kind = self.number("I")
        if kind == _ARRAY:
            return self._array(self.number("I"), self.number("Q"))
        if kind == _STRING:
            return self.string()
        number = self.number(code := _code(kind))
        return float(str(np.float32(number))) if code == "f" else number  # 0.7 as it was written, not 0.69999999.

    def _array(self, kind: int, count: int) -> Callable[[], list[Any]]:
        if kind != _STRING:
            return partial(_numbers, self.take(count * struct.calcsize(code := _code(kind))), code, count=count)
        if count > _MOST_STRINGS:
            raise DamageError(f"is damaged (it claims an array of {count:,} strings)")
        content, length, end = self._content, _LENGTH.unpack_from, self.position
        size, digest = _WALKED.get(count, (0, b""))
        if _digest(content[end : end + size]) == digest:
            return partial(_strings, self.take(size), count=count)
        try:
            for _ in range(count):
                end += 8 + length(content, end)[0]
        except (struct.error, OverflowError):
            end = len(content) + 1
        strings = self.take(end - self.position)
        _WALKED[count] = len(strings), _digest(strings)
        return partial(_strings, strings, count=count)


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


def _code(kind: int) -> str:
    if kind not in _NUMBERS:
        raise DamageError(f"is damaged (it has {'nested arrays' if kind == _ARRAY else f'a value of type {kind}'})")
    return _NUMBERS[kind]


def _numbers(content: bytes, code: str, *, count: int) -> list[Any]:
    return list(struct.unpack(f"<{count}{code}", content))


def _strings(content: bytes, *, count: int) -> list[str]:
    strings, length, end = [], _LENGTH.unpack_from, 0
    for _ in range(count):
        start = end + 8
        end = start + length(content, end)[0]
        strings.append(content[start:end].decode(errors="replace"))
    return strings
