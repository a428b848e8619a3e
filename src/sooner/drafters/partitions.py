"""Partitions of what drafters learn across requests."""

import functools
import hashlib

DIGEST_BYTES = 16


@functools.lru_cache(maxsize=1024)
def salt_digest(cache_salt: str | None) -> bytes:
    """Stands for a salt wherever it would be stored."""
    return hashlib.blake2b(ascii(cache_salt).encode(), digest_size=DIGEST_BYTES).digest()
