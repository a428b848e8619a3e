"""What a draft model must share with its target. It can be read without building a tokenizer."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Vocabulary:
    pieces: Sequence[str | None]
    """By id."""
    added: Collection[int]

    def explain_mismatch(self, draft: "Vocabulary") -> str | None:
        """Why a draft model with that vocabulary cannot serve this one's model; None if it can."""
        ours, theirs = self.pieces, draft.pieces
        known: set[str | None] = set()
        for token, (our_piece, their_piece) in enumerate(zip(ours, theirs, strict=False)):
            if our_piece == their_piece:
                continue
            # Fine-tuning renames added tokens, which is harmless. Moving a token is not.
            is_renamed = token in self.added and token in draft.added
            if not is_renamed or their_piece in (known := known or set(ours)):
                return f"token {token} is {our_piece!r} for the model but {their_piece!r} for the draft"
        shorter, longer = (draft, self) if len(ours) > len(theirs) else (self, draft)
        if any(token not in longer.added for token in range(len(shorter.pieces), len(longer.pieces))):
            return f"the model has {len(ours):,} tokens but the draft has {len(theirs):,}"
        return None
