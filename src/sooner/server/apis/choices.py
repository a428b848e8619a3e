"""What OpenAI's chats and completions share. A whole reply is a single chunk that holds every token."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from sooner.chat.protocol import Generation
from sooner.replies import Piece
from sooner.server.apis.exchange import Body, Exchange
from sooner.server.bodies import data_event
from sooner.server.dialects import DONE
from sooner.server.outputs import Output
from sooner.server.scores import Json, ScoreWriter
from sooner.server.usage import speculation, usage
from sooner.text.tokenizer import Tokenizer

KEEP_ALIVE = b": keep-alive\n\n"


class Choice(ABC):
    def __init__(self, output: Output, body: Generation, tokenizer: Tokenizer) -> None:
        self.output, self.request = output, output.request
        self.has_begun = False
        self._body = body
        self._tokenizer = tokenizer
        self._scores = ScoreWriter(tokenizer)

    def take(self, index: int) -> Json | None:
        """The tokens that came since the last call, or None if there is nothing to show yet.

        It must be written, with `fragments`, before the next call.
        """
        start = self.output.tokens_sent
        if not (pieces := self.output.take()):
            return None
        reply, written = self.output.reply, [piece for piece in pieces if piece.token_id is not None]
        choice: Json = {"index": index, "logprobs": None, "finish_reason": reply and reply.finish_reason}
        has_news = self._fill(choice, pieces, range(start, self.output.tokens_sent))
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
    def _fill(self, choice: Json, pieces: list[Piece], positions: range) -> bool:
        """Add the one field with the text, set the logprobs of these positions, and say whether there is any text."""


def take_in_order(choices: Sequence[Choice]) -> Iterator[Json]:
    """No choice begins before an earlier one: OpenAI's client numbers them as they arrive."""
    for index, choice in enumerate(choices):
        if chunk := choice.take(index):
            yield chunk
        if not choice.has_begun:
            break


class ChoicesExchange(Exchange[Body]):
    def __init__(self, body: Body, model_name: str, kind: str, no_text: Json) -> None:
        """`no_text` is the text's field in a chunk that has none."""
        super().__init__(body, model_name)
        self._choices: list[Choice] = []
        self._head: Json = {"id": self.id, "object": kind, "created": int(time.time()), "model": model_name}
        self._no_news = {"index": 0, "logprobs": None, "finish_reason": None, **no_text}

    def whole(self) -> Iterator[tuple[str, Any]]:
        yield from self._head.items()
        yield "choices", (choice.take(index) for index, choice in enumerate(self._choices))
        yield from self._closing(with_usage=True).items()

    def news(self) -> Iterator[bytes]:
        options = self.body.stream_options
        for chunk in take_in_order(self._choices):
            if (reply := self.outputs[chunk["index"]].reply) and reply.error:
                return
            running = {"usage": usage(self.outputs, self.body.n)} if options.continuous_usage_stats else {}
            events = [{**self._head, "choices": iter([part]), **running} for part in self._parts(chunk)]
            if self.has_ended:
                events += [{**self._head, "choices": []}] * options.include_usage
                events[-1] |= self._closing(options.include_usage)
            for event in events:
                yield from data_event(event)

    def pulse(self, progress: Json) -> bytes:
        return b"".join(data_event({**self._head, "choices": [self._no_news], **progress})) if progress else KEEP_ALIVE

    def ending(self) -> bytes:
        return DONE

    def _parts(self, chunk: Json) -> list[Json]:
        return [chunk]

    def _closing(self, with_usage: bool) -> Json:
        counts = {"usage": usage(self.outputs, self.body.n)} if with_usage else {}
        return counts | {"metrics": speculation(self.outputs)}
