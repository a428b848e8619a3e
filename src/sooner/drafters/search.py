"""Finding a text's ending earlier in it, or in another text."""

import sys
from collections.abc import Iterable


def as_text(tokens: Iterable[int]) -> str:
    """One character for each token, so that Python's string search does the work."""
    return "".join([chr(token % sys.maxunicode) for token in tokens])


def matched_length(text: str, end: int, ending: str) -> int:
    """How many characters before `end` in `text` equal the last ones of `ending`."""
    length, limit = 0, min(end, len(ending))
    while length < limit and text[end - 1 - length] == ending[-1 - length]:
        length += 1
    return length
