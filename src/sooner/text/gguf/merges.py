"""The pairs of tokens that BPE joins, best first: as a file lists them, or as its scores imply."""

from typing import Any

import tokenizers

from sooner.errors import one_line
from sooner.text.gguf.stored import SPACE, StoredTokenizer

Merges = list[tuple[str, str]]

_LONGEST_MERGED = 256
"""SentencePiece stops at 16 characters unless told otherwise. The search grows with the square of the length."""


def stored_merges(stored: StoredTokenizer) -> Merges:
    if not stored.has("merges") and all(len(one) == 1 or at in stored.added for at, one in enumerate(stored.pieces)):
        return []  # Writers leave an empty list out.
    merges = stored.array("merges", (str,))
    if _longest(merges) > _longest(stored.pieces) + 1:  # The library finds other faults, but panics at this one.
        raise stored.damaged("a merge is longer than any token")
    return [merge.partition(" ")[::2] for merge in merges]


def merges_from_scores(stored: StoredTokenizer) -> Merges:
    """SentencePiece joins whichever two neighbours make the token with the highest score."""
    pieces, added = stored.pieces, stored.added
    scores = stored.array("scores", (float, int), len(pieces))[: len(pieces)]
    tokens = [token for token in range(len(pieces)) if token not in added]
    if len({scores[token] for token in tokens}) == 1:
        # Conversion from tokenizer.json drops the scores. Ids follow them, but for runs of spaces, which come last.
        scores = [-token if piece.strip(SPACE) else -len(pieces) for token, piece in enumerate(pieces)]
    for token in stored.runs_of_spaces:
        scores[token] = float("inf")
    ranked = sorted((pieces[token] for token in tokens), key=len, reverse=True)
    ranked.sort(key=dict(zip(pieces, scores, strict=True)).__getitem__, reverse=True)
    known = set(ranked)
    return [
        (left, right)
        for piece in ranked
        if len(piece) <= _LONGEST_MERGED
        for cut in range(len(piece) - 1, 0, -1)
        if (right := piece[cut:]) in known and (left := piece[:cut]) in known
    ]


def make_bpe(stored: StoredTokenizer, merges: Merges, **options: Any) -> tokenizers.Tokenizer:
    ids = stored.ids
    try:
        return tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, **options))
    except Exception as error:  # The library raises nothing more specific.
        raise stored.damaged(one_line(error)[:120]) from None


def _longest(strings: list[str]) -> int:
    return max(map(len, map(str.encode, strings)), default=0)
