"""The limits on a request."""

import re

import numpy as np

from sooner.chat.errors import BodyError

MAX_NESTING = 128
MAX_CONTAINERS = 100_000
MAX_KEYS = 300_000
"""Objects and arrays, and their keys. Nothing else is served while a body is parsed."""
MAX_SCHEMA_CHARACTERS = 256 * 2**10
MAX_CHOICES = 128
"""`n` times the number of prompts."""
MAX_MESSAGES = 10_000
MAX_TOOLS = 512
MAX_OTHER_FILES = 1024
"""Beside the one whose middle is filled in."""
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_CHARACTERS_PER_TOKEN = 32
"""Text longer than this times the context is refused without being tokenised."""

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_MARKS = bytes(byte for byte in range(256) if byte not in b"[]{}:")
_STEPS = bytes.maketrans(b"[{]}:", b"\x01\x01\xff\xff\x00")


def check_json_shape(text: bytes) -> None:
    if text.count(b"[") + text.count(b"{") <= MAX_NESTING and text.count(b":") <= MAX_KEYS:
        return
    steps = _STRING.sub(b"", text).translate(_STEPS, _NOT_MARKS)
    if np.frombuffer(steps, np.int8).cumsum(dtype=np.int32).max(initial=0) > MAX_NESTING:
        raise BodyError(f"the JSON is nested more than {MAX_NESTING} deep; flatten it")
    if steps.count(1) > MAX_CONTAINERS or steps.count(0) > MAX_KEYS:
        raise BodyError(
            f"the JSON has more than {MAX_CONTAINERS:,} objects and arrays, or {MAX_KEYS:,} keys; send less"
        )


def check_schema_size(text: str, param: str) -> None:
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise BodyError(f"{param} has more than {MAX_SCHEMA_CHARACTERS:,} characters; simplify it", param=param)
