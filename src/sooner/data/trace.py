"""A recorded request, ready to be replayed."""

from collections.abc import Sequence
from typing import NamedTuple


class Trace(NamedTuple):
    """Its texts are token ids."""

    category: str
    prompt: Sequence[int]
    response: Sequence[int]
    prediction: Sequence[int] = ()
    cache_salt: str | None = None
