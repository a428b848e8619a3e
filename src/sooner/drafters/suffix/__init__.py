"""Suffix decoding: guesses copied from the request's own text and from earlier responses."""

from sooner.drafters.suffix.drafter import SuffixDrafter
from sooner.drafters.suffix.index import SuffixIndex

__all__ = ["SuffixDrafter", "SuffixIndex"]
