"""Tells a chat's reasoning, content and tool calls apart."""

import secrets
from collections.abc import Iterable, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from sooner.replies import Piece, Reply
from sooner.text.reasoning import ReasoningSplitter
from sooner.text.tokenizer import Tokenizer
from sooner.text.tool_calls import ToolCall, ToolParser


class Parts(NamedTuple):
    reasoning: str
    content: str
    calls: list[ToolCall]


def describe_call(call: ToolCall) -> dict[str, Any]:
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": call._asdict()}


@dataclass
class AnswerReader:
    """It reads one reply, piece by piece or whole."""

    tokenizer: Tokenizer
    splitter: ReasoningSplitter | None
    tool_parser: ToolParser | None
    shown_tags: Set[int]
    """If there are any, the request spells out all special tokens, and the others are dropped here."""
    several_calls: bool
    reasoning_tokens: int = 0
    calls: int = 0

    def push(self, piece: Piece) -> Parts:
        tokens = () if piece.token_id is None else (piece.token_id,)
        parts = self._read(self._drop_special(piece.text, tokens, self.shown_tags), final=piece.reply is not None)
        self.reasoning_tokens += bool(self.splitter and self.splitter.is_inside)
        return parts

    def read(self, reply: Reply) -> Parts:
        return self._read(self._drop_special(reply.text, reply.token_ids, self.shown_tags), final=True)

    def whole_text(self, reply: Reply) -> str:
        """Without the special tokens that were spelled out only for the parsers."""
        return self._drop_special(reply.text, reply.token_ids, frozenset())

    def _read(self, text: str, *, final: bool) -> Parts:
        thought, text = self.splitter.push(text, final=final) if self.splitter else ("", text)
        text, calls = self.tool_parser.push(text, final=final) if self.tool_parser else (text, [])
        calls = calls if self.several_calls else calls[: 1 - self.calls]
        self.calls += len(calls)
        return Parts(thought, text, calls)

    def _drop_special(self, text: str, tokens: Iterable[int], kept: Set[int]) -> str:
        for token in sorted(set(tokens) - kept) if self.shown_tags else ():
            if self.tokenizer.is_special(token):
                text = text.replace(self.tokenizer.token_bytes(token).decode(errors="replace"), "")
        return text
