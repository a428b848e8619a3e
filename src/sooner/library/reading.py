"""Reads a request's output for the library's caller, whole or piece by piece."""

from collections.abc import Sequence

from sooner.chat.answers import AnswerReader
from sooner.engine.request import Request
from sooner.errors import RequestError, one_line
from sooner.replies import Piece, Reply
from sooner.sampling.params import SamplingParams
from sooner.sampling.structure import StructuredOutputs
from sooner.text.detokenizer import Detokenizer
from sooner.text.events import Answer, CallBroken, CallEnd, CallStart, Event, Finish
from sooner.text.tokenizer import ChatPrompt, Tokenizer


class Reading:
    """Make it before the request is added. `asked` is the caller's own, where tools may have replaced its grammar."""

    def __init__(self, request: Request, tokenizer: Tokenizer, asked: SamplingParams) -> None:
        self.request = request
        self._structure = StructuredOutputs.from_option(asked.structured_outputs)
        self._reader: AnswerReader | None = None
        self._cutter: _PreludeCutter | None = None
        if isinstance(request.tokens, ChatPrompt):
            self._reader = AnswerReader(tokenizer, request.tokens, request.params)
            self._cutter = _PreludeCutter(tokenizer, request.tokens, request.params)
        self._events: list[Event] = []
        self._told = self._ready = 0
        """Places among the events. Those of a call are ready once it is known to be whole."""
        self._is_in_call = False
        self._shown: list[str] = []

    def whole(self) -> Reply:
        """Once the request has ended."""
        reply = self.request.reply
        assert reply is not None
        if self._reader and self._cutter:
            self._events, self._shown = self._reader.read(reply), [self._cutter.cut(reply.token_ids, reply.text)]
        return self._complete(reply)

    def next_piece(self) -> Piece:
        """Once the request has one."""
        piece = self.request.pieces.popleft()
        if piece.reply and piece.reply.error:
            raise RequestError(piece.reply.error)
        if self._reader and self._cutter:
            answer = self._settled(self._reader.push([piece]))
            self._shown.append(self._cutter.cut(() if piece.token_id is None else (piece.token_id,), piece.text))
            piece = Piece(self._shown[-1], piece.token_id, piece.drafter, piece.logprobs, piece.reply)
            piece.content, piece.reasoning, piece.tool_calls = answer.content, answer.reasoning, answer.calls
        if piece.reply:
            self._complete(piece.reply)
        return piece

    def _settled(self, events: Sequence[Event]) -> Answer:
        for event in events:
            self._events.append(event)
            if isinstance(event, CallStart | CallEnd | CallBroken | Finish):
                self._is_in_call = isinstance(event, CallStart)
            if not self._is_in_call:
                self._ready = len(self._events)
        start, self._told = self._told, self._ready
        return Answer.of(self._events[start : self._ready])

    def _complete(self, reply: Reply) -> Reply:
        if self._reader:
            answer, reply.text = Answer.of(self._events), "".join(self._shown)
            reply.reasoning, reply.content, reply.tool_calls = answer.reasoning, answer.content, answer.calls
        reply._written = self.request.pieces.written
        if self._structure and self._structure.is_json and not reply.tool_calls:
            reply._parsed, reply._parse_error = _parse(reply, self._structure)
        return reply


def _parse(reply: Reply, structure: StructuredOutputs) -> tuple[object, str | None]:
    """The answer's value, or else why it has none."""
    if reply.finish_reason != "stop":  # Even if it happens to be valid, as the start of a number is.
        return None, (
            f"the answer was cut short after {len(reply.token_ids)} tokens, so it cannot be parsed; "
            "raise max_tokens, or shorten the prompt if the context is full"
        )
    try:
        return structure.parse(reply.content), None
    except Exception as error:  # The caller's validators may raise anything, which must not cost the other replies.
        if reply.stop_reason is not None:
            return None, f"the answer was cut short by the stop {reply.stop_reason!r}; leave that out"
        return None, f"the answer is not what was asked for ({one_line(error)}); see reply.content"


class _PreludeCutter:
    """The library's text is what a caller's own grammar describes, so it leaves out the reasoning before that."""

    def __init__(self, tokenizer: Tokenizer, prompt: ChatPrompt, params: SamplingParams) -> None:
        structure = StructuredOutputs.from_option(params.structured_outputs)
        is_hidden = structure and not structure.starts_after and not prompt.outline.has_call_grammar
        self._prelude = prompt.outline.prelude(tokenizer) if is_hidden else None
        self._decoder = Detokenizer(tokenizer, prompt, skip_special_tokens=params.skip_special_tokens)
        self._stage = self._owed = 0

    def cut(self, tokens: Sequence[int], text: str) -> str:
        """The text lags behind its tokens near a stop string, so characters may be owed."""
        if self._prelude:
            self._stage, start = self._prelude.follow(self._stage, tokens)
            self._owed += sum(len(self._decoder.push(token)) for token in tokens[:start])
            self._prelude = self._prelude if start is None else None
        shown = "" if self._prelude else text[self._owed :]
        self._owed -= len(text) - len(shown)
        return shown
