"""Turns a reply's tokens into events."""

from collections import deque
from collections.abc import Iterable

from sooner.replies import Piece, Reply
from sooner.sampling.params import SamplingParams
from sooner.text.detokenizer import Detokenizer
from sooner.text.events import CallBroken, CallEnd, CallStart, Event, Finish, joined
from sooner.text.formats.cursor import Cursor
from sooner.text.formats.schemas import Schema
from sooner.text.formats.scribe import Scribe
from sooner.text.tokenizer import ChatPrompt, Tokenizer


class AnswerReader:
    """It reads one reply, piece by piece or whole."""

    def __init__(self, tokenizer: Tokenizer, prompt: ChatPrompt, params: SamplingParams) -> None:
        outline = prompt.outline.under(params)
        self.reasoning_tokens = 0
        self._marker = _Marker(tokenizer, ChatPrompt(prompt[-8:], outline), params)
        self._cursor = Cursor(outline.marks)
        schemas = {name: Schema(parameters) for name, parameters in outline.tools.items()}
        self._scribe = Scribe(outline.marks, schemas, shows_reasoning=outline.format.thinking is not None)
        self._parser = outline.format.read(self._cursor, self._scribe, is_reasoning=outline.reasoning == "open")
        self._several_calls = outline.several_calls
        self._has_called = self._is_in_extra_call = False

    def push(self, pieces: Iterable[Piece]) -> list[Event]:
        """The events that are now certain. After a reply's last piece, they end with `Finish`."""
        events: list[Event] = []
        for piece in pieces:
            events += self._read(() if piece.token_id is None else (piece.token_id,), piece.text, piece.reply)
            self.reasoning_tokens += self._scribe.is_reasoning and piece.token_id is not None
        return joined(events)

    def read(self, reply: Reply) -> list[Event]:
        return joined(self._read(reply.token_ids, reply.text, reply))

    def _read(self, tokens: Iterable[int], text: str, reply: Reply | None) -> list[Event]:
        self._cursor.add(self._marker.mark(tokens, text, is_last=reply is not None))
        if reply:
            self._cursor.has_ended, self._cursor.is_cut = True, reply.finish_reason != "stop"
        next(self._parser, None)
        events = [event for event in self._scribe.events if self._is_wanted(event)]
        self._scribe.events.clear()
        if reply:
            reason = reply.finish_reason
            events.append(Finish("tool_calls" if self._has_called and reason == "stop" else reason, reply))
        return events

    def _is_wanted(self, event: Event) -> bool:
        if isinstance(event, CallStart):
            self._is_in_extra_call = self._has_called and not self._several_calls
        is_wanted = not self._is_in_extra_call
        if isinstance(event, CallEnd | CallBroken):
            self._has_called |= isinstance(event, CallEnd)
            self._is_in_extra_call = False
        return is_wanted


class _Marker:
    """Marks the reply's text where its tokens are markers. The text lags behind them near a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: ChatPrompt, params: SamplingParams) -> None:
        self._marks = prompt.outline.marks
        self._spellings = {token: marker for marker, token in self._marks.ids.items()}
        self._decoder = Detokenizer(tokenizer, prompt, skip_special_tokens=params.skip_special_tokens)
        self._decoded = self._passed = 0
        self._markers: deque[tuple[int, str]] = deque()
        """Each with the place in the text at which it ends."""
        self._held = ""

    def mark(self, tokens: Iterable[int], text: str, *, is_last: bool) -> str:
        for token in tokens if self._spellings else ():
            self._decoded += len(self._decoder.push(token))
            if token in self._spellings:
                self._markers.append((self._decoded, self._spellings[token]))
        text, parts, start = self._held + text, [], 0
        certain = len(text)
        while self._markers:
            end, marker = self._markers[0]
            if (end := end - self._passed) > len(text):
                certain = len(text) if is_last else min(len(text), end - len(marker))
                break
            parts += [text[start : end - len(marker)], self._marks.mark(marker)]
            start = end
            self._markers.popleft()
        self._held, self._passed = text[certain:], self._passed + certain
        return "".join([*parts, text[start:certain]])
