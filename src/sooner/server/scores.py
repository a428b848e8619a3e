"""Log-probabilities in the shapes of OpenAI and vLLM, read from their tables as they are written."""

import codecs
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sooner.sampling.logprobs import ScoreTable
from sooner.server.bodies import Column
from sooner.text.tokenizer import Tokenizer

Json = dict[str, Any]
Span = tuple[ScoreTable, range]

_IMPOSSIBLE = -9999.0
"""OpenAI's stand-in for -inf, which JSON lacks."""


class ScoreWriter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def of_prompt(self, table: ScoreTable) -> Column:
        return Column(
            {
                token: {"logprob": _finite(logprob), "rank": rank, "decoded_token": self._name(token)}
                for token, logprob, rank in table.entries(position)
            }
            or None
            for position in range(len(table))
        )

    def of_chat(self, table: ScoreTable, positions: range) -> Json:
        return {"content": Column(self._chat_entry(table.entries(at), table.width - 1) for at in positions)}

    def of_completion(self, spans: Sequence[Span], first_token: int, offsets: Iterable[int]) -> Json:
        """`first_token` stands at the position that has no scores, if the spans include a prompt's first."""

        def positions() -> Iterator[tuple[ScoreTable, int]]:
            return ((table, position) for table, span in spans for position in span)

        def owns() -> Iterator[tuple[int, float] | None]:
            return itertools.starmap(ScoreTable.own, positions())

        first = self._tokenizer.decode([first_token], skip_special_tokens=False)
        first = self._key(first_token) if "\ufffd" in first else first
        return {
            "tokens": Column(self._key(own[0]) if own else first for own in owns()),
            "token_logprobs": Column(own and _finite(own[1]) for own in owns()),
            "top_logprobs": Column(self._by_key(table.entries(position)) or None for table, position in positions()),
            "text_offset": Column(offsets),
        }

    def _chat_entry(self, entries: Sequence[tuple[int, float, int]], count: int) -> Json:
        bytes_of = self._tokenizer.token_bytes
        described = [
            (rank, {"token": self._name(token), "logprob": _finite(logprob), "bytes": list(bytes_of(token))})
            for token, logprob, rank in entries
        ]
        likeliest = sorted(described, key=lambda pair: pair[0])[:count]
        return {**described[0][1], "top_logprobs": [entry for _, entry in likeliest]}

    def _by_key(self, entries: Sequence[tuple[int, float, int]]) -> dict[str, float]:
        """The first is the token that stands there. A later one that has the same text goes by its id."""
        keyed: dict[str, float] = {}
        for token, logprob, _ in entries:
            key = self._key(token)
            keyed[f"token_id:{token}" if key in keyed else key] = _finite(logprob)
        return keyed

    def _key(self, token: int) -> str:
        """Part of a character is spelled as OpenAI spells it."""
        spelling = self._tokenizer.token_bytes(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def _name(self, token: int) -> str:
        return self._tokenizer.token_bytes(token).decode(errors="replace")


def echo_offsets(tokenizer: Tokenizer, tokens: Iterable[int], text: str) -> Iterator[int]:
    """Where each token of a prompt begins in its text, which lacks what the tokenizer added: a BOS, or a space."""
    utf8, offset = codecs.getincrementaldecoder("utf-8")("replace"), 0
    for token in tokens:
        spelling = tokenizer.token_bytes(token)
        piece = utf8.decode(spelling)
        yield min(offset + begins_in(piece, spelling), len(text))
        if not text.startswith(piece, offset):
            piece = "" if tokenizer.is_special(token) else piece.removeprefix(" ")
        offset += len(piece)


def begins_in(piece: str, spelling: bytes) -> int:
    """Where a token begins in the text that it released: after the mark for a character that it left incomplete."""
    return int(piece.startswith("\ufffd") and piece[1:] == spelling.decode(errors="replace"))


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _IMPOSSIBLE
