"""One choice of a response, in OpenAI's shapes. A whole reply is a single chunk that holds every token."""

import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence, Set
from typing import Any

from sooner.chat.protocol import ChatRequest, CompletionRequest, Generation
from sooner.engine.request import Request
from sooner.replies import Logprobs, Piece, Reply
from sooner.text.reasoning import ReasoningSplitter
from sooner.text.tokenizer import Tokenizer
from sooner.text.tool_calls import ToolCall, ToolParser

Json = dict[str, Any]

_IMPOSSIBLE = -9999.0
"""OpenAI's stand-in for -inf, which JSON lacks."""


class Choice(ABC):
    def __init__(self, request: Request, body: Generation, tokenizer: Tokenizer, asked: Json) -> None:
        self.request = request
        self.asked = asked
        """The prompt, as a recording holds it."""
        self.tokens_sent = self.reasoning_tokens = 0
        self.reply: Reply | None = None
        """Set once the last piece is taken, which can be a moment before the request has it."""
        self._body = body
        self._tokenizer = tokenizer
        self.has_begun = False

    def take(self, index: int) -> Json | None:
        """The tokens that came since the last call, or None if there is nothing to show yet."""
        pieces = [self.request.pieces.popleft() for _ in range(len(self.request.pieces))]
        if not pieces:
            return None
        reply, written = pieces[-1].reply, [piece for piece in pieces if piece.token_id is not None]
        self.reply = reply
        self.tokens_sent += len(written)
        choice: Json = {"index": index, "logprobs": None, "finish_reason": reply and reply.finish_reason}
        has_news = self._fill(choice, pieces)
        if reply:
            choice["stop_reason"] = reply.stop_reason
        if self._body.return_token_ids:
            choice["token_ids"] = [piece.token_id for piece in written]
        if self._body.return_guesses:
            choice["guesses"] = [{"text": piece.text, "drafter": piece.drafter} for piece in written]
        if not self.has_begun:
            choice |= self.prompt_fields()
        self.has_begun = True
        return choice if has_news or len(choice) > 4 or choice["logprobs"] else None

    def prompt_fields(self) -> Json:
        fields: Json = {}
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = self.request.tokens[: self.request.context.prompt_length]
        if self._body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = [
                entry
                and {
                    token: {"logprob": _finite(one.logprob), "rank": one.rank, "decoded_token": one.decoded_token}
                    for token, one in entry.items()
                }
                for entry in self.request.prompt_logprobs or ()
            ]
        return fields

    @abstractmethod
    def _fill(self, choice: Json, pieces: Sequence[Piece]) -> bool:
        """Add the one field with the text, set the logprobs, and say whether there is any text."""


class ChatChoice(Choice):
    def __init__(
        self,
        request: Request,
        body: ChatRequest,
        tokenizer: Tokenizer,
        asked: Json,
        splitter: ReasoningSplitter | None,
        tool_parser: ToolParser | None,
        shown_tags: Set[int],
    ) -> None:
        """With `shown_tags`, the request spells out all special tokens, and the others are dropped here."""
        super().__init__(request, body, tokenizer, asked)
        self._chat = body
        self._splitter = splitter
        self._tool_parser = tool_parser
        self._shown_tags = shown_tags
        self._calls = 0

    def _fill(self, choice: Json, pieces: Sequence[Piece]) -> bool:
        thoughts, content, calls = zip(*map(self._parse, pieces), strict=True)
        message: Json = {} if self.has_begun else {"role": "assistant", "content": ""}
        if any(content):
            message["content"] = "".join(content)
        if any(thoughts) and self._chat.include_reasoning:
            message["reasoning"] = message["reasoning_content"] = "".join(thoughts)
        described = [self._describe(call) for group in calls for call in group if self._may_call()]
        if described:
            message |= {"tool_calls": described, "content": message.get("content") or None}
        if self._calls and choice["finish_reason"] == "stop":
            choice["finish_reason"] = "tool_calls"
        if self._chat.logprobs:
            choice["logprobs"] = {"content": [self._scores(piece.logprobs) for piece in pieces if piece.logprobs]}
        choice["delta" if self._body.stream else "message"] = message
        return bool(message)

    def _parse(self, piece: Piece) -> tuple[str, str, list[ToolCall]]:
        final, text, token = piece.reply is not None, piece.text, piece.token_id
        if (
            self._shown_tags
            and token is not None
            and token not in self._shown_tags
            and self._tokenizer.is_special(token)
        ):
            text = text.replace(self._tokenizer.token_bytes(token).decode(errors="replace"), "")
        thought, text = self._splitter.push(text, final=final) if self._splitter else ("", text)
        self.reasoning_tokens += bool(self._splitter and self._splitter.is_inside)
        text, calls = self._tool_parser.push(text, final=final) if self._tool_parser else (text, [])
        return thought, text, calls

    def _may_call(self) -> bool:
        return self._chat.parallel_tool_calls or not self._calls

    def _describe(self, call: ToolCall) -> Json:
        self._calls += 1
        place = {"index": self._calls - 1} if self._body.stream else {}
        return {**place, "id": f"call_{secrets.token_hex(12)}", "type": "function", "function": call._asdict()}

    def _scores(self, logprobs: Logprobs) -> Json:
        entries = [
            (
                one.rank,
                {
                    "token": one.decoded_token,
                    "logprob": _finite(one.logprob),
                    "bytes": list(self._tokenizer.token_bytes(token)),
                },
            )
            for token, one in logprobs.items()
        ]
        ranked = sorted(entries, key=lambda pair: pair[0])[: self._chat.top_logprobs]
        return {**entries[0][1], "top_logprobs": [entry for _, entry in ranked]}


class CompletionChoice(Choice):
    def __init__(
        self, request: Request, body: CompletionRequest, tokenizer: Tokenizer, prompt: Any, only_echoes: bool
    ) -> None:
        super().__init__(request, body, tokenizer, {"prompt": prompt})
        self._echo = None if not body.echo else prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
        self._has_logprobs = body.logprobs is not None
        self._only_echoes = only_echoes
        self._offset = 0

    def _fill(self, choice: Json, pieces: Sequence[Piece]) -> bool:
        if self._only_echoes:
            pieces, self.tokens_sent, choice["finish_reason"] = [], 0, "length"
        echoes = self._echo is not None and not self.has_begun
        choice["text"] = ((self._echo or "") if echoes else "") + "".join(pieces)
        if self._has_logprobs:
            prompt = (self.request.prompt_logprobs or []) if echoes else []
            choice["logprobs"] = self._scores([*prompt, *(piece.logprobs for piece in pieces if piece.logprobs)])
        return bool(choice["text"])

    def _scores(self, entries: Sequence[Logprobs | None]) -> Json:
        scores: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for entry in entries:
            own = next(iter(entry.values())) if entry else None
            text = (
                own.decoded_token if own else self._tokenizer.decode(self.request.tokens[:1], skip_special_tokens=False)
            )
            top = {one.decoded_token: _finite(one.logprob) for one in entry.values()} if entry else None
            for column, value in zip(
                scores.values(), (text, own and _finite(own.logprob), top, self._offset), strict=True
            ):
                column.append(value)
            self._offset += len(text)
        return scores


def take_in_order(choices: Sequence[Choice]) -> list[Json]:
    """No choice begins before an earlier one: OpenAI's client numbers them as they arrive."""
    chunks = []
    for index, choice in enumerate(choices):
        if chunk := choice.take(index):
            chunks.append(chunk)
        if not choice.has_begun:
            break
    return chunks


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _IMPOSSIBLE
