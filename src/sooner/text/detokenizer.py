"""Turns a reply's tokens into text as they arrive, and finds its stop strings."""

import codecs
from collections.abc import Sequence
from typing import Self

from sooner.sampling.params import SamplingParams
from sooner.text.tokenizer import ChatPrompt, Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_LONGEST_PARTIAL_CHARACTER = 3


class Detokenizer:
    """Works on each token's bytes, so a push costs the same however much came before.

    The text is what decoding prompt and reply together would add to the prompt, except that a chat's answer is decoded
    alone. It keeps the markers of its reasoning and calls, and no stop string applies within its reasoning.
    Invalid bytes become U+FFFD.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        *,
        stop: Sequence[str] = (),
        include_stop: bool = False,
        skip_special_tokens: bool = True,
    ) -> None:
        self.stopped: str | None = None
        """The stop string that ended the text. Later tokens are ignored."""
        self._tokenizer = tokenizer
        self._stops = [string for string in ([stop] if isinstance(stop, str) else stop) if string]
        self._include_stop = include_stop
        self._skip_special_tokens = skip_special_tokens
        self._released: list[str] = []
        self._held = ""
        self._may_stop = True
        self._stoppable = 0
        """How many of the latest characters came while stop strings had force. The preamble may have kept others."""
        outline = prompt_ids.outline if isinstance(prompt_ids, ChatPrompt) else None
        self._markers = frozenset(outline.marks.ids.values() if outline else ())
        self._preamble = outline and outline.preamble(self._stops)

        tail = b""
        for token in reversed(prompt_ids):
            tail = self._bytes_of(token) + tail
            if len(tail) >= _LONGEST_PARTIAL_CHARACTER:
                break
        self._at_start = not tail or bool(outline and outline.opens_answer)
        self._utf8 = _Utf8Decoder("replace")
        self._utf8.decode(tail)  # A prompt of ids can end inside a character that the reply completes.

    @classmethod
    def of_reply(cls, tokenizer: Tokenizer, prompt_ids: Sequence[int], params: SamplingParams) -> Self:
        return cls(
            tokenizer,
            prompt_ids,
            stop=params.stop or (),
            include_stop=params.include_stop_str_in_output,
            skip_special_tokens=params.skip_special_tokens,
        )

    @property
    def text(self) -> str:
        """Everything released so far."""
        return "".join(self._released)

    def push(self, token: int, *, may_stop: bool = True) -> str:
        """The text that is now safe to show: whole characters that cannot begin a stop string."""
        self._may_stop = may_stop
        piece = self._bytes_of(token)
        if not piece or self.stopped is not None:
            return ""
        if self._at_start:
            self._at_start = False
            if piece.startswith(b" "):
                piece = self._trim_first(token, piece)
        return self._release(self._utf8.decode(piece), final=False)

    def finish(self) -> str:
        """The text that was held back, now that no token follows."""
        return "" if self.stopped is not None else self._release(self._utf8.decode(b"", final=True), final=True)

    def _bytes_of(self, token: int) -> bytes:
        if self._skip_special_tokens and self._tokenizer.is_special(token) and token not in self._markers:
            return b""
        return self._tokenizer.token_bytes(token)

    def _trim_first(self, token: int, piece: bytes) -> bytes:
        """SentencePiece-style tokenizers drop the space that begins a text; byte-level ones keep it."""
        alone = self._tokenizer.decode([token], skip_special_tokens=False)
        return piece if "\ufffd" in alone else alone.encode()

    def _release(self, text: str, *, final: bool) -> str:
        if self._stops:
            self._stoppable = self._stoppable + len(text) if self._may_stop else 0
            before, text = self._preamble.split(text) if self._preamble else ("", text)
            text += self._preamble.finish() if self._preamble and final else ""
            text = before + self._cut_at_stop(self._held + text, final)
        if text:
            self._released.append(text)
        return text

    def _cut_at_stop(self, text: str, final: bool) -> str:
        # A stop string that was complete while it had no force stays without it.
        spared = max(len(self._held), len(text) - self._stoppable)
        found = [(text.find(stop, max(spared - len(stop) + 1, 0)), stop) for stop in self._stops]
        if hits := [hit for hit in found if hit[0] >= 0]:
            start, stop = min(hits)  # The earliest, then the shortest.
            self.stopped = stop
            return text[: start + len(stop)] if self._include_stop else text[:start]
        safe = len(text)
        for stop in () if final else self._stops:
            start = text.find(stop[0], 0, safe)
            while start >= 0 and not stop.startswith(text[start:]):
                start = text.find(stop[0], start + 1, safe)
            if start >= 0:
                safe = start
        self._held = text[safe:]
        return text[:safe]
