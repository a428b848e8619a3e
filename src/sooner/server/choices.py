"""One choice of a response, in OpenAI's shapes. A whole reply is a single chunk that holds every token."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from sooner.chat.answers import AnswerReader
from sooner.chat.protocol import ChatRequest, CompletionRequest, Generation
from sooner.engine.request import Request
from sooner.replies import Piece, Reply, ToolCall
from sooner.server.scores import Json, ScoreWriter, begins_in, echo_offsets
from sooner.text.detokenizer import Detokenizer
from sooner.text.events import CallArguments, CallStart, Finish, Reasoning, Text, gathered
from sooner.text.tokenizer import Tokenizer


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
        self._scores = ScoreWriter(tokenizer)
        self.has_begun = False

    def take(self, index: int) -> Json | None:
        """The tokens that came since the last call, or None if there is nothing to show yet.

        It must be written, with `fragments`, before the next call.
        """
        pieces = self.request.pieces.take_all()
        if not pieces:
            return None
        reply, written = pieces[-1].reply, [piece for piece in pieces if piece.token_id is not None]
        self.reply = reply
        positions = range(self.tokens_sent, self.tokens_sent + len(written))
        self.tokens_sent = positions.stop
        choice: Json = {"index": index, "logprobs": None, "finish_reason": reply and reply.finish_reason}
        has_news = self._fill(choice, pieces, positions)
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
        if self._body.prompt_logprobs is not None and self.request.prompt_logprobs:
            fields["prompt_logprobs"] = self._scores.of_prompt(self.request.prompt_logprobs)
        return fields

    @abstractmethod
    def _fill(self, choice: Json, pieces: Sequence[Piece], positions: range) -> bool:
        """Add the one field with the text, set the logprobs of these positions, and say whether there is any text."""


class ChatChoice(Choice):
    def __init__(
        self, request: Request, body: ChatRequest, tokenizer: Tokenizer, asked: Json, reader: AnswerReader
    ) -> None:
        super().__init__(request, body, tokenizer, asked)
        self._chat = body
        self._reader = reader
        self._calls = 0

    def _fill(self, choice: Json, pieces: Sequence[Piece], positions: range) -> bool:
        events = self._reader.push(pieces)
        self.reasoning_tokens = self._reader.reasoning_tokens
        message: Json = {} if self.has_begun else {"role": "assistant", "content": ""}
        calls: list[Json] = []
        for event in events if self._body.stream else gathered(events):
            if isinstance(event, Text):
                message["content"] = message.get("content", "") + event.text
            elif isinstance(event, Reasoning) and self._chat.include_reasoning:
                message["reasoning"] = message["reasoning_content"] = message.get("reasoning", "") + event.text
            elif isinstance(event, CallStart):
                place = {"index": self._calls} if self._body.stream else {}
                calls.append(place | ToolCall(event.id, event.name, "").to_dict())
                self._calls += 1
            elif isinstance(event, CallArguments):
                calls = calls or [{"index": self._calls - 1, "function": {}}]
                calls[-1]["function"]["arguments"] = event.text
            elif isinstance(event, Finish):
                choice["finish_reason"] = event.reason
        if calls:
            message |= {"tool_calls": calls, "content": message.get("content") or None}
        if self.request.logprobs is not None:
            choice["logprobs"] = self._scores.of_chat(self.request.logprobs, positions)
        choice["delta" if self._body.stream else "message"] = message
        return bool(message)


class CompletionChoice(Choice):
    def __init__(self, request: Request, body: CompletionRequest, tokenizer: Tokenizer, asked: Json, echo: str) -> None:
        super().__init__(request, body, tokenizer, asked)
        self._echo = echo
        self._is_echoing = body.echo
        self._only_echoes = body.echo and body.max_tokens == 0
        # Pieces cannot give the offsets, since they hold back what may become a stop string.
        self._text = Detokenizer(tokenizer, request.tokens, skip_special_tokens=request.params.skip_special_tokens)
        self._written = 0

    def _fill(self, choice: Json, pieces: Sequence[Piece], positions: range) -> bool:
        if self._only_echoes:
            pieces, positions, self.tokens_sent, choice["finish_reason"] = [], range(0), 0, "length"
        choice["text"] = ("" if self.has_begun else self._echo) + "".join(pieces)
        request = self.request
        if request.logprobs is not None:
            spans, offsets = [(request.logprobs, positions)], self._offsets(positions)
            if self._is_echoing and not self.has_begun and (prompt := request.prompt_logprobs):
                spans.insert(0, (prompt, range(len(prompt))))
                tokens = itertools.islice(request.tokens, len(prompt))
                offsets = itertools.chain(echo_offsets(self._tokenizer, tokens, self._echo), offsets)
            choice["logprobs"] = self._scores.of_completion(spans, request.tokens[0], offsets)
        return bool(choice["text"])

    def _offsets(self, positions: range) -> Iterator[int]:
        """Where each token begins in the text. Those of a stop string that was cut off stand at its end."""
        for position in positions:
            token = self.request.tokens[self.request.context.prompt_length + position]
            piece = self._text.push(token)
            offset = self._written + begins_in(piece, self._tokenizer.token_bytes(token))
            self._written += len(piece)
            yield len(self._echo) + (min(offset, len(self.reply.text)) if self.reply else offset)


def take_in_order(choices: Sequence[Choice]) -> Iterator[Json]:
    """No choice begins before an earlier one: OpenAI's client numbers them as they arrive."""
    for index, choice in enumerate(choices):
        if chunk := choice.take(index):
            yield chunk
        if not choice.has_begun:
            break
