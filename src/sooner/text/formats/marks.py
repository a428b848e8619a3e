"""The markers of a format that are tokens of their own."""

import re
from collections.abc import Mapping

SIGNS = "\ud800-\ud8ff"
"""For a class of characters."""


class Marks:
    """Such a marker counts only as that token: a model that spells it out is quoting it.

    In marked text the token is a lone surrogate, which no decoded text holds.
    """

    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = ids
        self._signs = {marker: chr(0xD800 + place) for place, marker in enumerate(ids)}
        self._spellings = {ord(sign): marker for marker, sign in self._signs.items()}
        self._pattern = re.compile(f"({'|'.join(map(re.escape, sorted(ids, key=len, reverse=True))) or '(?!)'})")
        self._marked: dict[str, str] = {}

    def split(self, literal: str) -> list[str]:
        """Into markers and the text between them."""
        return [part for part in self._pattern.split(literal) if part]

    def mark(self, literal: str) -> str:
        """Only for a format's own literals, since it is remembered."""
        if literal not in self._marked:
            self._marked[literal] = "".join(self._signs.get(part, part) for part in self.split(literal))
        return self._marked[literal]

    def unmark(self, text: str) -> str:
        return text if text.isascii() else text.translate(self._spellings)
