"""Tells JSON that is too deep or too large to parse, without parsing it."""

import re

import numpy as np

MAX_NESTING = 128
MAX_CONTAINERS = 100_000
MAX_KEYS = 300_000
"""Objects and arrays, and their keys. Nothing else is served while a body is parsed."""

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_MARKS = bytes(byte for byte in range(256) if byte not in b"[]{}:")
_STEPS = bytes.maketrans(b"[{]}:", b"\x01\x01\xff\xff\x00")


def shape_fault(text: bytes) -> str | None:
    if text.count(b"[") + text.count(b"{") <= MAX_NESTING and text.count(b":") <= MAX_KEYS:
        return None
    steps = _STRING.sub(b"", text).translate(_STEPS, _NOT_MARKS)
    if np.frombuffer(steps, np.int8).cumsum(dtype=np.int32).max(initial=0) > MAX_NESTING:
        return f"the JSON is nested more than {MAX_NESTING} deep; flatten it"
    if steps.count(1) > MAX_CONTAINERS or steps.count(0) > MAX_KEYS:
        return f"the JSON has more than {MAX_CONTAINERS:,} objects and arrays, or {MAX_KEYS:,} keys; send less"
    return None
